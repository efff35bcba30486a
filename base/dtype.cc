#include "base/dtype.h"

#include <array>
#include <string_view>

namespace roundel {
namespace {

struct Traits {
  std::string_view name;
  std::size_t size;
};

constexpr auto kTraits = std::to_array<Traits>({
    {"bool", 1},
    {"int8", 1},
    {"uint8", 1},
    {"int16", 2},
    {"uint16", 2},
    {"int32", 4},
    {"uint32", 4},
    {"int64", 8},
    {"uint64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"complex64", 8},
    {"complex128", 16},
    {"float8_e4m3fn", 1},
    {"float8_e4m3fnuz", 1},
    {"float8_e5m2", 1},
    {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1},
});
static_assert(kTraits.size() == static_cast<std::size_t>(DType::last) + 1);

}  // namespace

std::size_t size_of(DType dtype) {
  return kTraits.at(static_cast<std::size_t>(dtype)).size;
}

std::string to_text(DType dtype) {
  return std::string(kTraits.at(static_cast<std::size_t>(dtype)).name);
}

}  // namespace roundel
