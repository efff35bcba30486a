#include "bindings/tensorflow/xla_config.h"

#include <charconv>
#include <iomanip>
#include <mutex>
#include <sstream>
#include <utility>

#include "bindings/tensorflow/api.h"

namespace roundel::tf {

const XlaConfig& XlaConfig::of(std::string_view text) {
  // Never destroyed, because a compiled program may still run while the process exits.
  static auto& parsed = *new std::map<std::string, XlaConfig, std::less<>>();
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  auto found = parsed.find(text);
  if (found == parsed.end()) found = parsed.try_emplace(std::string(text), text).first;
  return found->second;
}

XlaConfig::XlaConfig(std::string_view text) {
  std::istringstream pairs{std::string(text)};
  for (std::string key, value; pairs >> std::quoted(key) >> std::quoted(value);) {
    if (key == "operand") {
      operands_.push_back(parse_type(value));
    } else if (key == "result") {
      results_.push_back(parse_type(value));
    } else if (key == "numbers") {
      number_count_ = static_cast<std::size_t>(parse_number(value).value);
    } else {
      attributes_[key] = value;
    }
  }
}

XlaConfig::Number XlaConfig::parse_number(std::string_view text) {
  Number number{.is_index = text.starts_with('?')};
  if (number.is_index) text.remove_prefix(1);
  if (std::from_chars(text.begin(), text.end(), number.value).ec != std::errc()) {
    xla::reject("\"" + std::string(text) + "\" in place of a number");
  }
  return number;
}

/// The text has TensorFlow's number for the dtype, and then the dimensions.
XlaConfig::TensorType XlaConfig::parse_type(const std::string& text) {
  std::istringstream words(text);
  int dtype = 0;
  words >> dtype;
  TensorType type{.dtype = to_dtype(static_cast<DataType>(dtype))};
  for (std::string word; words >> word;) type.shape.push_back(parse_number(word));
  return type;
}

XlaArguments::XlaArguments(const XlaConfig& config, std::vector<double> numbers,
                           void* const* operands, void* const* results)
    : config_(&config), numbers_(std::move(numbers)) {
  add(operands_, config.operands_, operands);
  add(results_, config.results_, results);
}

std::string XlaArguments::text(std::string_view name) const {
  const auto found = config_->attributes_.find(name);
  if (found == config_->attributes_.end()) xla::reject("no attribute " + std::string(name));
  return found->second;
}

std::int32_t XlaArguments::integer(std::string_view name) const {
  return static_cast<std::int32_t>(real(name));
}

double XlaArguments::real(std::string_view name) const {
  return value_of(XlaConfig::parse_number(text(name)));
}

double XlaArguments::value_of(XlaConfig::Number number) const {
  return number.is_index ? numbers_.at(static_cast<std::size_t>(number.value)) : number.value;
}

void XlaArguments::add(TensorList& list, std::span<const XlaConfig::TensorType> types,
                       void* const* data) const {
  for (const XlaConfig::TensorType& type : types) {
    list.add(*data++, type.dtype, static_cast<std::int32_t>(type.shape.size()), [&](int axis) {
      return static_cast<std::int64_t>(value_of(type.shape[static_cast<std::size_t>(axis)]));
    });
  }
}

}  // namespace roundel::tf
