#pragma once

#include "ops/collectives/context.h"

namespace roundel {

/// Splits a reduction across hosts into stages, so that each scale factor is applied exactly once.
struct Stages {
  /// Over the members of one host.
  Reduction on_host;
  /// Of two partial results.
  Reduction combine;
  /// Like `combine`, for the last two.
  Reduction complete;

  Stages(const CollectiveContext& context, DType dtype, const Reduction& whole) {
    const bool averages = whole.op == ReduceOp::average;
    on_host.op = combine.op = complete.op = averages ? ReduceOp::sum : whole.op;
    if (context.ranks().size() == 2) {
      // There is only one stage, which gives the same bits as on one host.
      complete = whole;
      return;
    }
    on_host.prescale = whole.prescale;
    complete.postscale = whole.postscale;
    // A partial sum in float16 could overflow where the average would not.
    Reduction& divider = dtype == DType::float16 ? on_host : complete;
    if (averages) divider.postscale /= static_cast<double>(context.set().size());
  }

  /// Whether a reduction may run in stages. That changes the order of its additions, and would
  /// truncate or overflow the partial results of scaled or averaged integers.
  static bool are_allowed(const CollectiveContext& context, DType dtype, const Reduction& whole) {
    if (context.ranks().size() == 2) return true;
    const bool is_scaled =
        whole.op == ReduceOp::average || whole.prescale != 1 || whole.postscale != 1;
    return !context.fabric().deterministic &&
           (is_real_float(dtype) || is_complex(dtype) || !is_scaled);
  }

  /// A member that is alone on its host, and has nothing to scale, uses its inputs as they are.
  [[nodiscard]] bool skips_host(const CollectiveContext& context) const {
    return context.layout().local_ranks.size() == 1 && on_host == combine;
  }
};

}  // namespace roundel
