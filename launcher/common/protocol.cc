#include "launcher/common/protocol.h"

namespace roundel::launcher {
namespace {

template <typename T>
concept Struct = requires(T value) { T::fields(value); };

struct Encoder {
  wire::Writer out;

  void operator()(wire::Number auto number) { out.number(number); }
  void operator()(const std::string& text) { out.text(text); }
  void operator()(const Environment::Values::value_type& entry) {
    out.text(entry.first);
    out.text(entry.second);
  }
  template <Struct T>
  void operator()(const T& value) {
    std::apply([&](const auto&... field) { ((*this)(field), ...); }, T::fields(value));
  }
  void operator()(const std::ranges::range auto& items) {
    out.number(items.size());
    for (const auto& item : items) (*this)(item);
  }
};

struct Decoder {
  wire::Reader in;

  template <wire::Number T>
  void operator()(T& number) {
    number = in.number<T>();
  }
  void operator()(std::string& text) { text = in.text(); }
  void operator()(Environment::Values& values) {
    for (std::size_t left = in.length(); left > 0; --left) {
      std::string& value = values[in.text()];
      value = in.text();
    }
  }
  template <Struct T>
  void operator()(T& value) {
    std::apply([&](auto&... field) { ((*this)(field), ...); }, T::fields(value));
  }
  template <typename T>
  void operator()(std::vector<T>& items) {
    items.resize(in.length());
    for (T& item : items) (*this)(item);
  }
  template <typename... Kinds>
  void operator()(std::variant<Kinds...>& message) {
    auto index = in.number<std::size_t>(sizeof...(Kinds) - 1);
    ((index-- == 0 ? (*this)(message.template emplace<Kinds>()) : void()), ...);
  }
};

}  // namespace

template <typename Message>
std::string encode(const Message& message) {
  wire::Bytes bytes;
  Encoder encoder{wire::Writer(bytes)};
  encoder(message.index());
  std::visit(encoder, message);
  return std::string(as_text(bytes));
}

template <typename Message>
Message decode(std::string_view bytes) {
  Message message;
  Decoder{wire::Reader(bytes_of(bytes))}(message);
  return message;
}

template std::string encode(const Order&);
template std::string encode(const Event&);
template std::string encode(const Errand&);
template Order decode(std::string_view);
template Event decode(std::string_view);
template Errand decode(std::string_view);

}  // namespace roundel::launcher
