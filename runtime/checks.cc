#include "runtime/checks.h"

#include <algorithm>
#include <cmath>

namespace roundel {
namespace {

void check_dtype(DType dtype, const Reduction& reduction) {
  const auto [op, prescale, postscale] = reduction;
  const bool adds = op == ReduceOp::sum || op == ReduceOp::average;
  if (is_float8(dtype)) {
    throw invalid_argument(dtype, " tensors can be moved but not reduced; convert them to ",
                           "bfloat16 or float32 first");
  }
  if (dtype == DType::boolean && adds) {
    throw invalid_argument("bool tensors have no ", op,
                           "; use Max for any, Min for all, or convert to an integer");
  }
  if (dtype == DType::boolean && (prescale != 1 || postscale != 1)) {
    throw invalid_argument("bool tensors take no prescale_factor or postscale_factor");
  }
  if (op == ReduceOp::adasum && !is_real_float(dtype)) {
    throw invalid_argument(dtype, " tensors have no Adasum");
  }
  if (is_bitwise(op) && (is_real_float(dtype) || is_complex(dtype))) {
    throw invalid_argument(dtype, " tensors have no ", op);
  }
  if (is_complex(dtype) && (op == ReduceOp::min || op == ReduceOp::max)) {
    throw invalid_argument(dtype, " tensors have no ", op);
  }
}

void check_reduction(const Descriptor& descriptor) {
  const auto [op, prescale, postscale] = descriptor.reduction;
  const bool adds = op == ReduceOp::sum || op == ReduceOp::average;
  if (descriptor.kind == Kind::reducescatter && !adds && !is_group(descriptor.set)) {
    throw invalid_argument("op must be Sum or Average, not ", op);
  }
  if (descriptor.kind != Kind::allreduce && op == ReduceOp::adasum)
    throw invalid_argument("only an allreduce has Adasum");
  if (is_bitwise(op) && (prescale != 1 || postscale != 1))
    throw invalid_argument(op, " takes no prescale_factor or postscale_factor");
  if (!std::isfinite(prescale)) throw invalid_argument("prescale_factor is ", prescale);
  if (!std::isfinite(postscale)) throw invalid_argument("postscale_factor is ", postscale);
  for (const TensorType& type : descriptor.tensors) check_dtype(type.dtype, descriptor.reduction);
}

void check_splits(Descriptor& descriptor, const ProcessSet& set, bool equal_splits) {
  if (descriptor.tensors.size() != 1) {
    throw invalid_argument("it takes one tensor, not ", descriptor.tensors.size());
  }
  const std::int64_t rows = descriptor.tensors.front().shape.front();
  const auto members = static_cast<std::int64_t>(set.size());
  std::vector<std::int64_t>& splits = descriptor.splits;
  if (equal_splits) {
    if (rows % members != 0) {
      throw invalid_argument(rows, " rows do not divide among ", members, " ranks; give splits");
    }
    splits.assign(set.size(), rows / members);
  }
  if (splits.size() != set.size()) {
    throw invalid_argument("splits ", bracketed(splits), " must have one entry for each of the ",
                           members, " ranks");
  }
  std::int64_t left = rows;
  for (const std::int64_t split : splits) {
    if (split < 0) throw invalid_argument("splits ", bracketed(splits), " has a negative entry");
    if (split > left) {
      throw invalid_argument("splits ", bracketed(splits), " add up to more than the tensor's ",
                             rows, " rows");
    }
    left -= split;
  }
}

}  // namespace

void check_operation(Descriptor& descriptor, const ProcessSet& set, Rank rank, bool equal_splits) {
  const auto which_set = [&] {
    return concat(is_group(set.id) ? "its group" : concat("process set ", set.public_id),
                  ", which has ranks ", bracketed(set.ranks));
  };
  const Kind kind = descriptor.kind;
  if (!set.contains(rank)) throw invalid_argument("rank ", rank, " is not in ", which_set());
  if (has_root(kind) && !set.contains(descriptor.root)) {
    throw invalid_argument("root_rank ", descriptor.root, " is not in ", which_set());
  }
  if (descriptor.is_from_any_rank()) {
    if (set.size() == 1) throw invalid_argument("there is no other rank in ", which_set());
  } else if (kind == Kind::send_recv) {
    const Rank peer = descriptor.members[descriptor.members.front() == rank ? 1 : 0];
    if (peer == rank) throw invalid_argument("rank ", rank, " cannot be at both of its ends");
    if (!set.contains(peer)) throw invalid_argument("rank ", peer, " is not in ", which_set());
  }
  const auto is_scalar = [](const TensorType& type) { return type.shape.empty(); };
  if ((has_uneven_rows(kind) || kind == Kind::reducescatter) &&
      std::ranges::any_of(descriptor.tensors, is_scalar)) {
    throw invalid_argument("it works along the first dimension, which a scalar does not have");
  }
  if (reduces(kind)) check_reduction(descriptor);
  if (kind == Kind::alltoall) check_splits(descriptor, set, equal_splits);
}

}  // namespace roundel
