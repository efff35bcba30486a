#include "ops/cuda/introductions.h"

#include <algorithm>
#include <map>
#include <type_traits>
#include <utility>

namespace roundel::cuda {
namespace {

struct Card {
  std::uint64_t serial;
  std::int64_t version;
  /// NCCL takes ranks whose NCCL_HOSTID differs for strangers, even on one GPU.
  std::uint64_t host_id;
  decltype(Plugin::Resources::uuid) uuid;
};
static_assert(std::has_unique_object_representations_v<Card>);

Work work_on(std::span<std::byte> bytes, Kind kind, Rank root = 0) {
  const TensorType row{DType::uint8, {1, std::ssize(bytes)}};
  const Descriptor descriptor{.kind = kind, .tensors = {row}, .root = root};
  const TensorView view(bytes.data(), row);
  return {std::make_shared<const Descriptor>(descriptor), {view}, {view}};
}

std::vector<Card> gather(const LaunchContext& launch_context, Card own) {
  const CollectiveContext& context = launch_context.context;
  std::vector<Card> cards(context.ranks().size());
  Work work = work_on(std::as_writable_bytes(std::span(&own, 1)), Kind::allgather);
  work.allocate = [&](std::size_t, const TensorType&) { return cards.data(); };
  std::vector<std::int64_t> rows(context.set().size());
  for (const Rank rank : context.ranks()) rows[context.set().index_of(rank)] = 1;
  launch_context.run_on_host(work, std::move(rows));
  return cards;
}

void check_versions(std::span<const Card> cards, std::span<const Rank> ranks,
                    const Topology& topology) {
  if (std::ranges::count(cards, cards.front().version, &Card::version) == std::ssize(cards)) return;
  std::vector<std::string> versions;
  for (const Card& card : cards) versions.push_back(version_text(static_cast<int>(card.version)));
  auto [account, dissenters] = topology.who_gave_what(ranks, versions);
  throw Error(ErrorCode::mismatch,
              concat("the versions of NCCL differ: ", account, ". Install the same one everywhere"),
              std::move(dissenters));
}

void check_gpus(std::span<const Card> cards, std::span<const Rank> ranks,
                const Topology& topology) {
  std::map<std::pair<std::uint64_t, decltype(Card::uuid)>, Rank> users;
  for (std::size_t i = 0; i < cards.size(); ++i) {
    const auto [first, is_new] = users.try_emplace({cards[i].host_id, cards[i].uuid}, ranks[i]);
    if (is_new) continue;
    throw Error(ErrorCode::mismatch,
                concat(topology.name(first->second), " and ", topology.name(ranks[i]),
                       " are on the same GPU, and NCCL needs one for each rank. Choose it by the "
                       "local rank, as in torch.cuda.set_device(hvd.local_rank())"),
                {first->second, ranks[i]});
  }
}

}  // namespace

bool introduce(const LaunchContext& launch_context, const Gpu& gpu, const Topology& topology,
               std::uint64_t serial) {
  const std::vector<Card> cards =
      gather(launch_context, {.serial = serial,
                              .version = gpu.resources().nccl_version,
                              .host_id = std::hash<std::string>()(gpu.host_id()),
                              .uuid = gpu.resources().uuid});
  if (serial != 0 && std::ranges::count(cards, serial, &Card::serial) == std::ssize(cards)) {
    return true;
  }
  check_versions(cards, launch_context.context.ranks(), topology);
  check_gpus(cards, launch_context.context.ranks(), topology);
  return false;
}

void share_from_first(const LaunchContext& launch_context, UniqueId& id) {
  Work work = work_on(id, Kind::broadcast, launch_context.context.ranks().front());
  launch_context.run_on_host(work);
}

}  // namespace roundel::cuda
