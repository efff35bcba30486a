#pragma once

#include <nccl.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <span>
#include <type_traits>

// What each of NCCL's calls sends, receives and computes.
namespace mock {

template <typename Body>
auto with_type(ncclDataType_t type, Body body) {
  switch (type) {
    // NOLINTNEXTLINE(bugprone-branch-clone): the types differ.
    case ncclInt8: return body(std::int8_t());
    case ncclUint8: return body(std::uint8_t());
    case ncclInt32: return body(std::int32_t());
    case ncclUint32: return body(std::uint32_t());
    case ncclInt64: return body(std::int64_t());
    case ncclUint64: return body(std::uint64_t());
    case ncclFloat16: return body(__half());
    case ncclBfloat16: return body(__nv_bfloat16());
    case ncclFloat32: return body(0.0F);
    default: return body(0.0);
  }
}

/// As in NCCL, each step rounds to the dtype, and Min and Max drop NaN.
template <typename T>
T combine(ncclRedOp_t op, T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    if (op == ncclMin || op == ncclMax) return op == ncclMin ? std::min(a, b) : std::max(a, b);
    T result{};
    op == ncclSum ? __builtin_add_overflow(a, b, &result) : __builtin_mul_overflow(a, b, &result);
    return result;
  } else {
    using Real = std::conditional_t<sizeof(T) == 8, double, float>;
    const auto x = static_cast<Real>(a);
    const auto y = static_cast<Real>(b);
    if (op == ncclMin || op == ncclMax) return T(op == ncclMin ? std::fmin(x, y) : std::fmax(x, y));
    return T(op == ncclSum ? x + y : x * y);
  }
}

struct Call {
  enum class Kind : std::uint8_t {
    allreduce,
    reducescatter,
    reduce,
    allgather,
    broadcast,
    send,
    receive
  };

  Kind kind;
  const void* from;
  void* to;
  std::size_t count;
  ncclDataType_t type;
  ncclRedOp_t op;
  /// The root, or the other end.
  int peer;

  [[nodiscard]] std::size_t bytes() const {
    return count * with_type(type, [](auto zero) { return sizeof(zero); });
  }

  [[nodiscard]] bool is_transfer() const { return kind >= Kind::send; }

  [[nodiscard]] std::span<const std::byte> sent(int me, int member) const {
    const bool sends = kind == Kind::broadcast
                           ? me == peer
                           : !is_transfer() || (kind == Kind::send && member == peer);
    if (!sends || (kind == Kind::reduce && member != peer)) return {};
    const std::size_t slot = kind == Kind::reducescatter ? static_cast<std::size_t>(member) : 0;
    return {static_cast<const std::byte*>(from) + slot * bytes(), bytes()};
  }

  [[nodiscard]] std::span<std::byte> received(int me, int member) const {
    if (kind == Kind::reduce && me != peer) return {};
    if (kind == Kind::send || (kind >= Kind::broadcast && member != peer)) return {};
    const std::size_t slot = kind == Kind::allgather ? static_cast<std::size_t>(member) : 0;
    return {static_cast<std::byte*>(to) + slot * bytes(), bytes()};
  }

  /// Applies the data received from `member`. Call this for each member in rank order.
  void deliver(int me, int member, const std::byte* arrived) const {
    const std::span into = received(me, member);
    if (kind > Kind::reduce || member == 0 || into.empty()) {
      std::copy_n(arrived, into.size(), into.data());
      return;
    }
    with_type(type, [&]<typename T>(T value) {
      for (T& total : std::span(static_cast<T*>(to), count)) {
        std::memcpy(static_cast<void*>(&value), arrived, sizeof(T));
        total = combine(op, total, value);
        arrived += sizeof(T);
      }
    });
  }
};

}  // namespace mock
