// Highway compiles this file once for each instruction set, and selects one at the first call.

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <type_traits>

#include "ops/kernels/copy.h"
#include "ops/kernels/internal.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/kernels/vectors.cc"
#include <hwy/foreach_target.h>  // Must come before highway.h.
#include <hwy/highway.h>
// For hwy::FlushStream.
#include <hwy/cache_control.h>

HWY_BEFORE_NAMESPACE();
namespace roundel::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// A format converts between an element's stored type and the vector lanes that compute on it.

template <typename T>
struct NativeFormat {
  using Stored = T;
  using Lanes = hn::ScalableTag<T>;
  static hn::Vec<Lanes> load(const T* from) { return hn::LoadU(Lanes(), from); }
  static void store(hn::Vec<Lanes> values, T* to) { hn::StoreU(values, Lanes(), to); }
};

/// The base of the 16-bit float formats, which round to nearest even on every target. Highway's own
/// conversions truncate or lose infinities on some targets and in some versions.
struct HalfFormat {
  using Stored = std::uint16_t;
  using Lanes = hn::ScalableTag<float>;
  using Words = hn::Rebind<std::int32_t, Lanes>;
  using Halves = hn::Rebind<std::uint16_t, Lanes>;

  static hn::Vec<Words> word(std::int32_t value) { return hn::Set(Words(), value); }
  static hn::Vec<Words> load_words(const Stored* from) {
    return hn::PromoteTo(Words(), hn::LoadU(Halves(), from));
  }
  /// Stores `magnitude` with the sign of `bits`.
  static void store_words(hn::Vec<Words> magnitude, hn::Vec<Words> bits, Stored* to) {
    const auto sign = hn::And(hn::ShiftRight<16>(bits), word(0x8000));
    hn::StoreU(hn::DemoteTo(Halves(), hn::Or(sign, magnitude)), Halves(), to);
  }
  template <int kDropped>
  static hn::Vec<Words> round_to_even(hn::Vec<Words> bits) {
    const auto odd = hn::And(hn::ShiftRight<kDropped>(bits), word(1));
    return hn::ShiftRight<kDropped>(hn::Add(bits, hn::Add(odd, word((1 << (kDropped - 1)) - 1))));
  }

  static constexpr std::int32_t kMagnitude = 0x7FFF'FFFF;
  static constexpr std::int32_t kInfinity = 0x7F80'0000;
};

struct BFloat16 : HalfFormat {
  static hn::Vec<Lanes> load(const Stored* from) {
    return hn::BitCast(Lanes(), hn::ShiftLeft<16>(load_words(from)));
  }
  static void store(hn::Vec<Lanes> values, Stored* to) {
    const auto bits = hn::BitCast(Words(), values);
    const auto magnitude = hn::And(bits, word(kMagnitude));
    const auto is_nan = hn::Gt(magnitude, word(kInfinity));
    store_words(hn::IfThenElse(is_nan, word(0x7FC0), round_to_even<16>(magnitude)), bits, to);
  }
};

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
struct Float16 {
  using Stored = hwy::float16_t;
  using Lanes = hn::ScalableTag<float>;
  using Halves = hn::Rebind<Stored, Lanes>;
  static hn::Vec<Lanes> load(const Stored* from) {
    return hn::PromoteTo(Lanes(), hn::LoadU(Halves(), from));
  }
  static void store(hn::Vec<Lanes> values, Stored* to) {
    hn::StoreU(hn::DemoteTo(Halves(), values), Halves(), to);
  }
};
#else
struct Float16 : HalfFormat {
  static hn::Vec<Lanes> load(const Stored* from) {
    const auto half = load_words(from);
    const auto sign = hn::ShiftLeft<16>(hn::And(half, word(0x8000)));
    const auto shifted = hn::ShiftLeft<13>(hn::And(half, word(0x7FFF)));
    // The multiplication moves the exponent to float32's bias, and normalises subnormal numbers.
    const auto finite = hn::Mul(hn::BitCast(Lanes(), shifted), hn::Set(Lanes(), 0x1p112F));
    const auto magnitude =
        hn::IfThenElse(hn::Lt(shifted, word(0x7C00 << 13)), hn::BitCast(Words(), finite),
                       hn::Or(shifted, word(kInfinity)));
    return hn::BitCast(Lanes(), hn::Or(sign, magnitude));
  }
  static void store(hn::Vec<Lanes> values, Stored* to) {
    const auto bits = hn::BitCast(Words(), values);
    const auto magnitude = hn::And(bits, word(kMagnitude));
    const auto normal = round_to_even<13>(hn::Sub(magnitude, word(112 << 23)));
    // Adding 0.5 rounds the value: a float32 near 0.5 has the precision of a subnormal float16.
    const auto half = hn::Set(Lanes(), 0.5F);
    const auto subnormal =
        hn::Sub(hn::BitCast(Words(), hn::Add(hn::Abs(values), half)), hn::BitCast(Words(), half));
    const auto finite = hn::IfThenElse(hn::Lt(magnitude, word(113 << 23)), subnormal,
                                       hn::Min(normal, word(0x7C00)));
    store_words(hn::IfThenElse(hn::Gt(magnitude, word(kInfinity)), word(0x7E00), finite), bits, to);
  }
};
#endif

template <ReduceOp kOp, bool kFloats, typename V>
HWY_INLINE V combine(V a, V b) {
  if constexpr (kOp == ReduceOp::sum) {
    return hn::Add(a, b);
  } else if constexpr (kOp == ReduceOp::product) {
    return hn::Mul(a, b);
  } else {
    const V extreme = kOp == ReduceOp::min ? hn::Min(a, b) : hn::Max(a, b);
    if constexpr (kFloats) {
      return hn::IfThenElse(hn::IsNaN(a), a, hn::IfThenElse(hn::IsNaN(b), b, extreme));
    }
    return extreme;
  }
}

template <typename Format, ReduceOp kOp>
void fold(const Reduction& reduction, const Operands& operands, Refill refill) {
  using Stored = Format::Stored;
  using Lane = hn::TFromD<typename Format::Lanes>;
  constexpr bool kFloats = std::is_floating_point_v<Lane>;
  const typename Format::Lanes lanes;

  // Division rounds better than multiplication by the reciprocal, unless the reciprocal is exact.
  const std::size_t divisor = operands.divisor(reduction.op);
  const bool divides = !std::has_single_bit(divisor);
  const double postscale = reduction.postscale / static_cast<double>(divides ? 1 : divisor);
  [[maybe_unused]] const auto before = hn::Set(lanes, static_cast<Lane>(reduction.prescale));
  [[maybe_unused]] const auto after = hn::Set(lanes, static_cast<Lane>(postscale));
  [[maybe_unused]] const auto count = hn::Set(lanes, static_cast<Lane>(divisor));

  const auto reduce_vector = [&](const auto& sources, auto locate) HWY_ATTR {
    const auto load = [&](const std::byte* source) HWY_ATTR {
      auto values = Format::load(locate(source));
      if constexpr (kFloats) values = hn::Mul(values, before);
      return values;
    };
    auto total = load(sources.front());
    for (std::size_t i = 1; i < sources.size(); ++i) {
      total = combine<kOp, kFloats>(total, load(sources[i]));
    }
    if constexpr (kFloats) {
      total = hn::Mul(total, after);
      if (divides) total = hn::Div(total, count);
    }
    return total;
  };

  // Copy to locals: the compiler must assume that a store through `into` aliases `operands`.
  const std::span sources = operands.sources;
  const std::span into = operands.into;
  const std::size_t step = hn::Lanes(lanes) * sizeof(Stored);
  const std::size_t rest = into.size() % step;
  const std::size_t end = into.size() - rest;
  const auto reduce_vectors = [&](const auto held_sources, auto before_store) HWY_ATTR {
    HWY_UNROLL(2)
    for (std::size_t at = 0; at < end; at += step) {
      const auto total = reduce_vector(held_sources, [at](const std::byte* source) {
        return reinterpret_cast<const Stored*>(source + at);
      });
      before_store(at);
      Format::store(total, reinterpret_cast<Stored*>(into.data() + at));
    }
  };

  const std::byte* const next = operands.next != nullptr ? operands.next : into.data();
  const auto prefetch = [next](std::size_t at) {
    __builtin_prefetch(next + at, /*for_writing=*/0, /*into the second-level cache*/ 2);
  };

  // The usual case has its own loops, which keep both addresses in registers.
  if (kOp != ReduceOp::sum || !kFloats || sources.size() != 2) {
    reduce_vectors(sources, prefetch);
  } else if (refill.from == nullptr) {
    reduce_vectors(std::array{sources[0], sources[1]}, prefetch);
  } else {
    reduce_vectors(std::array{sources[0], sources[1]}, [refill](std::size_t at) HWY_ATTR {
      using Bits = hwy::UnsignedFromSize<sizeof(Stored)>;
      const hn::Rebind<Bits, typename Format::Lanes> bits;
      hn::StoreU(hn::LoadU(bits, reinterpret_cast<const Bits*>(refill.from + at)), bits,
                 reinterpret_cast<Bits*>(refill.to + at));
    });
  }

  if (rest == 0) return;
  std::array<Stored, hn::MaxLanes(typename Format::Lanes())> padded{};
  const auto total = reduce_vector(sources, [&](const std::byte* source) {
    std::memcpy(static_cast<void*>(padded.data()), source + end, rest);
    return padded.data();
  });
  Format::store(total, padded.data());
  if (refill.from != nullptr) std::memcpy(refill.to + end, refill.from + end, rest);
  std::memcpy(into.data() + end, padded.data(), rest);
}

template <typename Format>
void reduce_as(const Reduction& reduction, const Operands& operands, Refill refill) {
  if constexpr (std::is_floating_point_v<hn::TFromD<typename Format::Lanes>>) {
    if (reduction.op == ReduceOp::product) {
      return fold<Format, ReduceOp::product>(reduction, operands, refill);
    }
  }
  switch (reduction.op) {
    case ReduceOp::min: return fold<Format, ReduceOp::min>(reduction, operands, refill);
    case ReduceOp::max: return fold<Format, ReduceOp::max>(reduction, operands, refill);
    default: return fold<Format, ReduceOp::sum>(reduction, operands, refill);
  }
}

/// Calls `visit(first element, count, stored, lanes)` for each vector, with two scratch arrays.
template <typename Format, typename Visit>
void for_each_vector(std::size_t elements, Visit visit) {
  using Lanes = Format::Lanes;
  std::array<typename Format::Stored, hn::MaxLanes(Lanes())> stored{};
  std::array<hn::TFromD<Lanes>, hn::MaxLanes(Lanes())> lanes{};
  for (std::size_t first = 0; first < elements; first += hn::Lanes(Lanes())) {
    visit(first, std::min(hn::Lanes(Lanes()), elements - first), stored.data(), lanes.data());
  }
}

template <typename Body>
void with_float_format(DType dtype, Body body) {
  switch (dtype) {
    case DType::float16: return body(Float16());
    case DType::bfloat16: return body(BFloat16());
    case DType::float32: return body(NativeFormat<float>());
    default: return body(NativeFormat<double>());
  }
}

}  // namespace

void reduce_on_target(DType dtype, const Reduction& reduction, const Operands& operands,
                      Refill refill) {
  if (is_real_float(dtype)) {
    with_float_format(
        dtype, [&]<typename Format>(Format) { reduce_as<Format>(reduction, operands, refill); });
  } else {
    with_integer(dtype,
                 [&]<typename T>(T) { reduce_as<NativeFormat<T>>(reduction, operands, refill); });
  }
}

void copy_on_target(std::span<const std::byte> from, std::byte* to, Cache cache) {
  const hn::ScalableTag<std::uint32_t> lanes;
  const std::size_t step = hn::Lanes(lanes) * sizeof(std::uint32_t);
  std::size_t done = std::min(from.size(), -reinterpret_cast<std::uintptr_t>(to) % step);
  std::memcpy(to, from.data(), done);
  for (; done + step <= from.size(); done += step) {
    const auto words = hn::LoadU(lanes, reinterpret_cast<const std::uint32_t*>(from.data() + done));
    auto* const into = reinterpret_cast<std::uint32_t*>(to + done);
    cache == Cache::bypass ? hn::Stream(words, lanes, into) : hn::Store(words, lanes, into);
  }
  std::memcpy(to + done, from.data() + done, from.size() - done);
  if (cache == Cache::bypass) hwy::FlushStream();
}

void widen_on_target(DType dtype, const std::byte* from, std::span<double> to) {
  with_float_format(dtype, [&]<typename Format>(Format) HWY_ATTR {
    for_each_vector<Format>(to.size(),
                            [&](auto first, auto count, auto* stored, auto* lanes) HWY_ATTR {
                              std::memcpy(static_cast<void*>(stored),
                                          from + first * sizeof(*stored), count * sizeof(*stored));
                              hn::StoreU(Format::load(stored), typename Format::Lanes(), lanes);
                              std::copy_n(lanes, count, &to[first]);
                            });
  });
}

void narrow_on_target(DType dtype, std::span<const double> from, std::byte* to) {
  with_float_format(dtype, [&]<typename Format>(Format) HWY_ATTR {
    using Lanes = Format::Lanes;
    for_each_vector<Format>(
        from.size(), [&](auto first, auto count, auto* stored, auto* lanes) HWY_ATTR {
          for (std::size_t i = 0; i < count; ++i)
            lanes[i] = static_cast<hn::TFromD<Lanes>>(from[first + i]);
          Format::store(hn::LoadU(Lanes(), lanes), stored);
          std::memcpy(to + first * sizeof(*stored), stored, count * sizeof(*stored));
        });
  });
}

}  // namespace roundel::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace roundel::kernels {

HWY_EXPORT(reduce_on_target);
HWY_EXPORT(copy_on_target);
HWY_EXPORT(widen_on_target);
HWY_EXPORT(narrow_on_target);

void copy_long(std::span<const std::byte> from, std::byte* to, Cache cache) {
  // On AMD Zen 3, memcpy's `rep movsb` is 15 times slower if the destination's page offset is 1 to
  // 31 bytes above the source's. That is the usual case from an outbox to a large malloc block.
  const auto address = [](const std::byte* at) { return reinterpret_cast<std::uintptr_t>(at); };
  const std::size_t lead = (address(to) - address(from.data())) % 4096;
  if (cache == Cache::bypass || (lead > 0 && lead < 32)) {
    return HWY_DYNAMIC_DISPATCH(copy_on_target)(from, to, cache);
  }
  std::memcpy(to, from.data(), from.size());
}

void widen(DType dtype, const std::byte* from, std::span<double> to) {
  HWY_DYNAMIC_DISPATCH(widen_on_target)(dtype, from, to);
}

void narrow(DType dtype, std::span<const double> from, std::byte* to) {
  HWY_DYNAMIC_DISPATCH(narrow_on_target)(dtype, from, to);
}

void reduce_with_vectors(DType dtype, const Reduction& reduction, const Operands& operands,
                         Refill refill) {
  HWY_DYNAMIC_DISPATCH(reduce_on_target)(dtype, reduction, operands, refill);
}

}  // namespace roundel::kernels
#endif
