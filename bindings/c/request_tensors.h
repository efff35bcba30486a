#pragma once

#include <roundel.h>

#include <span>
#include <vector>

#include "base/non_movable.h"
#include "runtime/handles.h"

namespace roundel {

/// Reads the tensors of one request into a `Work`, and refuses those that do not fit each other.
class RequestTensors : NonMovable {
 public:
  RequestTensors(const roundel_request& request, const ProcessSet& set, Rank rank, Work& work)
      : request_(request), set_(set), rank_(rank), work_(work) {}

  /// Also gives the descriptor its `tensors`, and its `splits` if the input has parts.
  void read_inputs(Descriptor& descriptor) const;
  /// The descriptor must have passed `check_operation`.
  void read_outputs(const Descriptor& descriptor) const;

 private:
  /// Where the caller's outputs say how to cut a tensor, the ranks need not agree on its rows.
  [[nodiscard]] bool is_cut_by_outputs(Kind kind, std::size_t index, const TensorType& type) const;
  void read_input_parts(Descriptor& descriptor) const;
  void read_scatter(Descriptor& descriptor) const;
  void read_gathered(const Descriptor& descriptor) const;
  void read_shards(const Descriptor& descriptor) const;
  /// Throws unless there are `tensors` times as many parts as members.
  void check_part_count(std::size_t count, std::size_t tensors) const;
  /// Has the inputs copied before the outputs are written, if they overlap other than in place.
  void handle_overlap(const Descriptor& descriptor) const;
  void handle_overlap(Device device, std::span<const TensorView> inputs,
                      std::span<const TensorView> outputs) const;

  const roundel_request& request_;
  const ProcessSet& set_;
  Rank rank_;
  Work& work_;
};

}  // namespace roundel
