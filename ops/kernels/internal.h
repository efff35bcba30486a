#pragma once

#include <cstdint>

#include "ops/kernels/reduce.h"

// Building blocks that only the kernels in this folder use.
namespace roundel::kernels {

/// Handles real floats with any reduction, and integers with an unscaled Sum, Min or Max.
/// Only a Sum or an Average of two sources may have a `refill`.
void reduce_with_vectors(DType dtype, const Reduction& reduction, const Operands& operands,
                         Refill refill = {});

/// These convert between a real floating-point dtype and float64.
void widen(DType dtype, const std::byte* from, std::span<double> to);
void narrow(DType dtype, std::span<const double> from, std::byte* to);

/// Calls `body` with a zero of the integer type that `dtype` names.
template <typename Body>
void with_integer(DType dtype, Body body) {
  switch (dtype) {
    case DType::int8: return body(std::int8_t{});
    case DType::uint8: return body(std::uint8_t{});
    case DType::int16: return body(std::int16_t{});
    case DType::uint16: return body(std::uint16_t{});
    case DType::int32: return body(std::int32_t{});
    case DType::uint32: return body(std::uint32_t{});
    case DType::int64: return body(std::int64_t{});
    case DType::uint64: return body(std::uint64_t{});
    default: throw invalid_argument("no kernel takes ", dtype, " as an integer");
  }
}

}  // namespace roundel::kernels
