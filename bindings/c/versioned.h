#pragma once

#include <roundel.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <string_view>

#include "bindings/c/status.h"

// Access to the structs of roundel.h that start with `struct_size`. The caller may have been built
// against an older header, so its struct may be shorter than the library's. Never dereference such
// a pointer directly, or index an array of them.

namespace roundel {

/// A struct's defaults, and its size in every released header and in the current one, oldest first.
///
/// To append a field to a struct: give the field a default in the struct's ROUNDEL_..._INIT, and
/// add the new size here. The field must make the struct larger, rather than fill its padding.
template <typename Struct>
struct Versions;

static_assert(sizeof(void*) == 8, "the sizes below are those of 64-bit platforms");

template <>
struct Versions<roundel_options> {
  static constexpr roundel_options kDefaults = ROUNDEL_OPTIONS_INIT;
  static constexpr std::array kSizes{56UL, 64UL};
};

template <>
struct Versions<roundel_info> {
  static constexpr roundel_info kDefaults = ROUNDEL_INFO_INIT;
  static constexpr std::array kSizes{48UL};
};

template <>
struct Versions<roundel_tensor> {
  static constexpr roundel_tensor kDefaults = ROUNDEL_TENSOR_INIT;
  static constexpr std::array kSizes{40UL};
};

template <>
struct Versions<roundel_request> {
  static constexpr roundel_request kDefaults = ROUNDEL_REQUEST_INIT;
  static constexpr std::array kSizes{128UL, 144UL, 192UL};
};

template <>
struct Versions<roundel_parameter> {
  static constexpr roundel_parameter kDefaults = ROUNDEL_PARAMETER_INIT;
  static constexpr std::array kSizes{48UL};
};

template <>
struct Versions<roundel_agreement> {
  static constexpr roundel_agreement kDefaults = ROUNDEL_AGREEMENT_INIT;
  static constexpr std::array kSizes{40UL};
};

template <>
struct Versions<roundel_step> {
  static constexpr roundel_step kDefaults = ROUNDEL_STEP_INIT;
  static constexpr std::array kSizes{88UL};
};

/// Returns the size of the caller's struct. Throws unless some released header has that size.
template <typename Struct>
std::size_t checked_size(const Struct* given, std::string_view argument) {
  constexpr auto& kSizes = Versions<Struct>::kSizes;
  static_assert(kSizes.back() == sizeof(Struct), "add the struct's new size to its Versions");
  const std::size_t size = required(given, argument).struct_size;
  if (std::ranges::find(kSizes, size) != kSizes.end()) return size;
  throw invalid_argument(argument, " has a struct_size of ", size, " instead of ", sizeof(Struct),
                         ": start from its ROUNDEL_..._INIT, and use a header that is no newer "
                         "than this library, " ROUNDEL_VERSION);
}

/// Copies the caller's struct. The fields that it lacks get their defaults.
template <typename Struct>
Struct read_versioned(const Struct* given, std::string_view argument) {
  const std::size_t size = checked_size(given, argument);
  if (size == sizeof(Struct)) return *given;
  Struct full = Versions<Struct>::kDefaults;
  std::memcpy(&full, given, size);
  full.struct_size = sizeof(Struct);
  return full;
}

/// The same for an element of the caller's array, whose stride is the size of the caller's struct.
template <typename Struct>
Struct read_versioned(const Struct* array, std::size_t index, std::string_view argument) {
  const std::size_t offset = index * checked_size(array, argument);
  const std::byte* const element = reinterpret_cast<const std::byte*>(array) + offset;
  return read_versioned(reinterpret_cast<const Struct*>(element), argument);
}

/// Fills in the fields that the caller's struct has, and keeps its `struct_size`.
template <typename Struct>
void write_versioned(Struct* given, Struct value, std::string_view argument) {
  value.struct_size = checked_size(given, argument);
  std::memcpy(given, &value, value.struct_size);
}

}  // namespace roundel
