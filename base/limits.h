#pragma once

#include <cstddef>

// Bounds on what a caller or a peer can make this process hold.
// docs/reference/limits.md lists them.
namespace roundel::limits {

inline constexpr std::size_t kRanks = 16'384;
inline constexpr std::size_t kNameBytes = 4'096;
inline constexpr std::size_t kReasonBytes = 65'536;
inline constexpr std::size_t kDimensions = 64;
inline constexpr std::size_t kGroupTensors = 65'536;
inline constexpr std::size_t kBallotRequests = 4'096;
inline constexpr std::size_t kRepeatedCalls = 1'024;
inline constexpr std::size_t kOpenHandles = 1'000'000;
inline constexpr std::size_t kCacheSlots = 1'000'000;
inline constexpr std::size_t kStoreValueBytes = std::size_t{512} << 20;
inline constexpr std::size_t kStoreBytes = std::size_t{8} << 30;
/// The largest message is a store compare_set, which carries two values.
inline constexpr std::size_t kMessageBytes = 2 * kStoreValueBytes + (std::size_t{1} << 20);

}  // namespace roundel::limits
