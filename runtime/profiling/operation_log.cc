#include "runtime/profiling/operation_log.h"

#include <algorithm>

namespace roundel::profiling {
namespace {

constexpr std::string_view kAgreedByVote = ": agreed by a vote";

std::string transport_of(const Descriptor& operation, const ProcessSet& set, const Fabric& fabric) {
  if (operation.device == Device::cuda) return "on the GPU";
  const auto host_of = [&](Rank rank) {
    return fabric.locations[static_cast<std::size_t>(rank)].host;
  };
  const auto [lowest, highest] = std::ranges::minmax(set.ranks, {}, host_of);
  return host_of(lowest) == host_of(highest)
             ? "over shared memory"
             : concat("between hosts over ", fabric.network->name());
}

}  // namespace

void OperationLog::submitted(const Descriptor& operation) const {
  if (!log_.shows(LogLevel::debug)) return;
  std::string line = concat(operation.label(), ": submitted");
  if (const std::size_t count = operation.tensors.size(); count == 1) {
    const TensorType& type = operation.tensors.front();
    line += concat(", ", type.dtype, " ", bracketed(type.shape), " on ", operation.device);
  } else if (count > 1) {
    line += concat(", ", count, " tensors on ", operation.device);
  }
  log_.debug(line);
}

void OperationLog::requested(const Descriptor& operation, Rank from) const {
  if (!log_.shows(LogLevel::trace)) return;
  log_.trace(
      concat(operation.label(), ": the coordinator has the request of ", job_.topology.name(from)));
}

void OperationLog::agreed(const Batch& batch, std::span<Work* const> works,
                          const ProcessSet& set) const {
  if (!log_.shows(LogLevel::debug)) return;
  std::size_t bytes = 0;
  for (const Work* work : works) bytes += work->descriptor->bytes();
  for (const Work* work : works) {
    const Descriptor& operation = *work->descriptor;
    const std::string label = operation.label();
    log_.debug(concat(label, batch.by_vote ? kAgreedByVote : ": agreed through the coordinator"));
    if (!moves_data(operation.kind)) continue;
    log_.trace(concat(label, ": runs ", transport_of(operation, set, job_.fabric), ", in ",
                      batch.by_vote ? "a batch" : concat("batch ", batch.number), " of ",
                      works.size(), works.size() == 1 ? " operation" : " operations", " and ",
                      bytes, " bytes"));
  }
}

void OperationLog::agreed_with_data(const Descriptor& operation) const {
  if (!log_.shows(LogLevel::debug)) return;
  log_.debug(concat(operation.label(), kAgreedByVote));
  if (!moves_data(operation.kind)) return;
  log_.trace(concat(operation.label(), ": its data came with the vote"));
}

void OperationLog::finished(const Descriptor& operation,
                            const std::optional<Error>& failure) const {
  if (!log_.shows(LogLevel::debug)) return;
  log_.debug(concat(operation.label(), failure ? concat(": failed: ", failure->what()) : ": done"));
}

}  // namespace roundel::profiling
