#include "net/bootstrap/handshake.h"

#include <nlohmann/json.hpp>

#include "base/wire.h"

namespace roundel::net {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Machine, kernel, network)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PeerInfo, host, machine, processors, terms)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Hello, version, rank, size, introduction)

namespace {

using nlohmann::json;

std::string dump(const json& message) {
  return message.dump(-1, ' ', false, json::error_handler_t::replace);
}

template <typename Convert>
auto parse(std::span<const std::byte> message, Convert convert) try {
  const auto* const text = reinterpret_cast<const char*>(message.data());
  const auto refuse_floats = [](int /*depth*/, json::parse_event_t /*event*/, json& value) {
    // Converting a huge float to an integer would be undefined behaviour.
    if (value.is_number_float()) throw wire::malformed("it has a fraction");
    return true;
  };
  return convert(json::parse(text, text + message.size(), refuse_floats));
} catch (const json::exception&) {
  throw wire::malformed("it is no handshake");
}

}  // namespace

std::string encode(const Hello& hello) {
  return dump(hello);
}

std::string encode(const Welcome& welcome) {
  if (const auto& refusal = welcome.refusal) {
    return dump(
        {{"refusal", refusal->what()}, {"code", refusal->code()}, {"blame", refusal->ranks()}});
  }
  return dump({{"host", welcome.host},
               {"is_one_machine", welcome.is_one_machine},
               {"generation", welcome.generation}});
}

Hello decode_hello(std::span<const std::byte> message) {
  return parse(message, [](const json& hello) { return hello.get<Hello>(); });
}

Welcome decode_welcome(std::span<const std::byte> message) {
  return parse(message, [](const json& welcome) -> Welcome {
    if (welcome.contains("refusal")) {
      return {.refusal = Error(welcome.at("code"), welcome.at("refusal"), welcome.at("blame"))};
    }
    return {.host = welcome.at("host"),
            .is_one_machine = welcome.at("is_one_machine"),
            .generation = welcome.at("generation")};
  });
}

}  // namespace roundel::net
