#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ops/collectives/collectives.h"

// Which bytes of a batch go to and come from each member. A vector has a sequence for each member
// that takes part, and `alignment` is that of the sequences.
namespace roundel {

BufferList whole_inputs(Works works, std::size_t alignment = 1);

/// alltoall: what goes to each member.
std::vector<BufferList> split_inputs(const CollectiveContext& context, Works works,
                                     std::size_t alignment = 1);

/// allgather, alltoall: allocates the outputs, and returns the parts that come from each member.
std::vector<BufferList> allocate_outputs(const CollectiveContext& context, Works works,
                                         std::span<const std::int64_t> rows,
                                         std::size_t alignment = 1);

struct Scattering {
  /// What this member adds to each member's outputs.
  std::vector<BufferList> shares;
  BufferList outputs;
};

/// reducescatter: the tensors of one dtype.
Scattering scatter_rows(const CollectiveContext& context, Works works, DType dtype,
                        std::size_t alignment = 1);

}  // namespace roundel
