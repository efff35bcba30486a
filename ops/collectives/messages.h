#pragma once

#include <array>
#include <cstddef>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "ops/collectives/buffer_list.h"
#include "ops/collectives/context.h"

namespace roundel {

/// The network messages of one step of an algorithm, between members of a set. They go straight
/// from and into the tensors if the transport and the tensors' layout allow it, and are staged
/// otherwise. Empty messages are skipped. Only the thread that runs the batch may use this.
class Messages : NonMovable {
 public:
  explicit Messages(const CollectiveContext& context, Tag tag = Tag::data);
  /// Abandons what is unfinished, so that no tensor is touched once an operation has failed.
  ~Messages();

  /// The memory of `from` must not change until `wait` returns.
  void send(std::size_t member, const BufferList& from);
  void receive(std::size_t member, BufferList into);

  /// Copies `from` to the staging buffer. The copy is valid until `clear`.
  std::span<const std::byte> stage(const BufferList& from);
  std::span<const std::byte> stage(std::span<const std::byte> from);
  void send(std::size_t member, std::span<const std::byte> staged);
  /// Receives into the staging buffer. With `Tag::ballot`, `size` is only an upper bound.
  void receive(std::size_t member, std::size_t size);

  /// Waits for all messages. Returns those received by size, in order and valid until `clear`.
  std::span<const Received> wait();
  /// Like `wait`, but returns nothing if `gives_up` is true first. See `Transport::wait`.
  std::optional<std::span<const Received>> wait(const std::function<bool()>& gives_up);
  /// Starts the next step. All messages must have finished.
  void clear();

 private:
  struct Message {
    Transfer transfer;
    std::size_t member = 0;
    /// Where a staged receive is copied to.
    BufferList into;
    /// Whether `wait` returns its bytes.
    bool is_returned = false;
  };

  Message& add(std::size_t member, std::size_t size);
  std::span<std::byte> allocate(std::size_t size);
  void use_staging(Transfer& transfer, std::span<const std::byte> bytes) const;
  /// Points the transfer at the tensors, or returns false if it must be staged.
  bool use_tensors(Transfer& transfer, const BufferList& list) const;

  const CollectiveContext& context_;
  Transport& transport_;
  Tag tag_;
  StagingBuffer staging_;
  std::size_t staged_bytes_ = 0;
  std::deque<Message> messages_;
  std::vector<Received> received_;
};

/// Where a pipeline is: at one step of one chunk.
struct PipelineStep {
  std::size_t chunk;
  std::size_t step;

  /// Two chunks are under way at a time, one in each lane.
  [[nodiscard]] std::size_t lane() const { return chunk % 2; }
};

/// Takes each chunk through `steps` steps. For each, `post(at, messages)` starts the messages, and
/// `finish(at, received)` handles them once they are done.
///
/// Two chunks take turns, so one chunk's messages are in flight while the other's data is reduced
/// or copied. A member waits only for its own messages, and so never for the rest of the set.
template <typename Post, typename Finish>
void run_pipeline(const CollectiveContext& context, std::size_t chunks, std::size_t steps,
                  Post post, Finish finish) {
  std::array<Messages, 2> lanes{Messages(context), Messages(context)};
  std::array<std::optional<PipelineStep>, 2> in_flight;
  const auto finish_lane = [&](std::size_t lane) {
    if (const auto at = std::exchange(in_flight.at(lane), std::nullopt)) {
      finish(*at, lanes.at(lane).wait());
      lanes.at(lane).clear();
    }
  };
  for (std::size_t first = 0; first < chunks; first += 2) {
    for (std::size_t step = 0; step < steps; ++step) {
      for (std::size_t lane = 0; lane < 2; ++lane) {
        finish_lane(lane);
        if (first + lane == chunks) continue;
        post(in_flight.at(lane).emplace(first + lane, step), lanes.at(lane));
      }
    }
  }
  finish_lane(0);
  finish_lane(1);
}

/// The size of a message in a pipeline: large enough to amortize its cost, and small enough that
/// its data is still in the core's cache when it is reduced.
inline std::size_t message_bytes(const CollectiveContext& context) {
  return std::max(slot_size(context.fabric().network->capacity(), 4), kCacheLine);
}

}  // namespace roundel
