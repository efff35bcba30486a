#include "ops/cuda/handshake.h"

#include <algorithm>
#include <map>
#include <type_traits>
#include <utility>

namespace roundel::cuda {
namespace {

struct RankInfo {
  std::uint64_t serial;
  std::int64_t version;
  /// A hash of NCCL_HOSTID. NCCL lets ranks share a GPU if their host ids differ.
  std::uint64_t host_id;
  decltype(Plugin::Properties::uuid) uuid;
};
static_assert(std::has_unique_object_representations_v<RankInfo>);

Work make_work(std::span<std::byte> bytes, Kind kind, Rank root = 0) {
  const TensorType row{DType::uint8, {1, std::ssize(bytes)}};
  const Descriptor descriptor{.kind = kind, .tensors = {row}, .root = root};
  const TensorView view(bytes.data(), row);
  return {std::make_shared<const Descriptor>(descriptor), {view}, {view}};
}

std::vector<RankInfo> allgather_info(const LaunchContext& launch, RankInfo own) {
  const CollectiveContext& collective = launch.collective;
  std::vector<RankInfo> infos(collective.ranks().size());
  Work work = make_work(std::as_writable_bytes(std::span(&own, 1)), Kind::allgather);
  work.allocate = [&](std::size_t, const TensorType&) { return infos.data(); };
  std::vector<std::int64_t> rows(collective.set().size());
  for (const Rank rank : collective.ranks()) rows[collective.set().index_of(rank)] = 1;
  launch.run_on_host(work, rows);
  return infos;
}

void check_versions(std::span<const RankInfo> infos, std::span<const Rank> ranks,
                    const Topology& topology) {
  std::vector<std::string> versions;
  for (const RankInfo& info : infos) {
    versions.push_back(version_text(static_cast<int>(info.version)));
  }
  if (std::ranges::count(versions, versions.front()) == std::ssize(versions)) return;
  auto [details, blamed] = topology.describe_mismatch(ranks, versions);
  throw Error(ErrorCode::mismatch,
              concat("the versions of NCCL differ: ", details, ". Install the same one everywhere"),
              std::move(blamed));
}

void check_gpus(std::span<const RankInfo> infos, std::span<const Rank> ranks,
                const Topology& topology) {
  std::map<std::pair<std::uint64_t, decltype(RankInfo::uuid)>, Rank> users;
  for (std::size_t i = 0; i < infos.size(); ++i) {
    const auto [first, is_new] = users.try_emplace({infos[i].host_id, infos[i].uuid}, ranks[i]);
    if (is_new) continue;
    throw Error(ErrorCode::mismatch,
                concat(topology.name(first->second), " and ", topology.name(ranks[i]),
                       " are on the same GPU, and NCCL needs one for each rank. Choose it by the "
                       "local rank, as in torch.cuda.set_device(hvd.local_rank())"),
                {first->second, ranks[i]});
  }
}

}  // namespace

bool handshake(const LaunchContext& launch, const Gpu& gpu, const Topology& topology,
               std::uint64_t serial) {
  const RankInfo own{.serial = serial,
                     .version = gpu.properties().nccl_version,
                     .host_id = std::hash<std::string>()(gpu.host_id()),
                     .uuid = gpu.properties().uuid};
  const std::vector<RankInfo> infos = allgather_info(launch, own);
  if (serial != 0 && std::ranges::count(infos, serial, &RankInfo::serial) == std::ssize(infos)) {
    return true;
  }
  check_versions(infos, launch.collective.ranks(), topology);
  check_gpus(infos, launch.collective.ranks(), topology);
  return false;
}

void broadcast_unique_id(const LaunchContext& launch, UniqueId& id) {
  Work work = make_work(id, Kind::broadcast, launch.collective.ranks().front());
  launch.run_on_host(work);
}

}  // namespace roundel::cuda
