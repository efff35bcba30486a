// Feeds arbitrary bytes to every decoder of a peer's messages. They may throw `Error`, and nothing
// else.

#include <algorithm>
#include <cstdint>

#include "controller/client.h"
#include "controller/codec.h"
#include "controller/coordinator.h"
#include "controller/relay/router.h"
#include "controller/relay/uplink.h"
#include "net/bootstrap/handshake.h"
#include "net/fragments.h"
#include "net/frames.h"
#include "runtime/store/protocol.h"

namespace roundel {
namespace {

using Input = std::span<const std::byte>;

Topology two_ranks() {
  return Topology({"a", "b"});
}

void frames(Input stream) {
  net::FrameReader reader(1000);
  net::Reassembler reassembler(1000);
  while (!stream.empty()) {
    const auto space = reader.space();
    const std::size_t size = std::min<std::size_t>(stream.size(), 7);
    std::ranges::copy(stream.first(size), space.begin());
    reader.filled(size);
    stream = stream.subspan(size);
    while (const auto frame = reader.next()) {
      if (frame->channel == net::Channel::fragment) reassembler.add(frame->payload);
    }
  }
}

/// Each message is received from both ranks, so that operations get agreed too.
void rank_messages(Input bytes) {
  Coordinator coordinator(two_ranks(), SetRegistry(2), {});
  RankMessageDecoder decoder;
  for (wire::Reader in(bytes); !in.empty();) {
    const RankMessage message = decoder.decode(in);
    for (const Rank rank : {0, 1}) coordinator.receive(rank, message, {});
    coordinator.take_messages();
  }
}

void coordinator_messages(Input bytes) {
  ControllerClient client(two_ranks(), SetRegistry(2), std::nullopt, /*uses_votes=*/true);
  client.submit({OperationId{1}, std::make_shared<const Descriptor>()});
  for (wire::Reader in(bytes); !in.empty();) client.receive(in.read<CoordinatorMessage>(), {});
}

/// Delivers the bytes to a relay group from either side, or to the coordinator from the relay.
void relayed(std::uint8_t way, Input bytes) {
  const Topology topology({"a", "b", "b"});
  const RelayGroup group{1, 2};
  SendQueue sends;
  if (way % 3 == 1) {
    Coordinator coordinator(topology, SetRegistry(3), {});
    RelayRouter router(coordinator, 3, {group});
    router.receive(1, bytes, {}, sends);
    router.send(coordinator.take_messages(), /*with_ages=*/true, sends);
  } else {
    for (const Rank rank : group)
      Uplink::create(rank, group, 2)->receive(way % 3, bytes, {}, sends);
  }
}

void decode(std::uint8_t decoder, Input input) {
  switch (decoder % 8) {
    case 0: frames(input); break;
    case 1: rank_messages(input); break;
    case 2: coordinator_messages(input); break;
    case 3: wire::decode<store::Command>(input); break;
    case 4: wire::decode<store::Reply>(input); break;
    case 5: net::decode_hello(input); break;
    case 6: relayed(decoder / 8, input); break;
    default: net::decode_welcome(input);
  }
}

}  // namespace
}  // namespace roundel

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's choice.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) try {
  if (size > 0) roundel::decode(data[0], std::as_bytes(std::span(data, size)).subspan(1));
  return 0;
} catch (const roundel::Error&) {
  return 0;
}
