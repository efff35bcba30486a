// What happens to a program built against an older header once a struct of the C API has grown.

#include "bindings/c/versioned.h"

#include <array>
#include <cstdint>

#include "test/support/errors.h"

namespace roundel {

struct OldStruct {
  std::size_t struct_size = sizeof(OldStruct);
  std::int64_t first = 0;
};

struct GrownStruct {
  std::size_t struct_size;
  std::int64_t first;
  std::int64_t appended;
};

template <>
struct Versions<GrownStruct> {
  static constexpr GrownStruct kDefaults{sizeof(GrownStruct), 0, 7};
  static constexpr std::array kSizes{sizeof(OldStruct), sizeof(GrownStruct)};
};

namespace {

TEST(Versioned, ReadsAnArrayOfOlderStructsWithDefaultsForNewFields) {
  const std::vector<OldStruct> old{{.first = 1}, {.first = 2}, {.first = 3}};
  for (std::size_t index = 0; index < old.size(); ++index) {
    const GrownStruct read =
        read_versioned(reinterpret_cast<const GrownStruct*>(old.data()), index, "inputs");
    EXPECT_EQ(read.first, old[index].first);
    EXPECT_EQ(read.appended, 7);
  }
}

TEST(Versioned, WritesNothingPastAnOlderStruct) {
  std::vector<OldStruct> old(2);
  write_versioned(reinterpret_cast<GrownStruct*>(old.data()), {.first = 5, .appended = 9}, "info");
  EXPECT_EQ(old[0].struct_size, sizeof(OldStruct));
  EXPECT_EQ(old[0].first, 5);
  EXPECT_EQ(old[1].struct_size, sizeof(OldStruct));
}

TEST(Versioned, RefusesASizeThatNoReleaseHas) {
  for (const std::size_t size : {0UL, sizeof(OldStruct) + 4, sizeof(GrownStruct) + 8}) {
    const GrownStruct given{.struct_size = size};
    EXPECT_THAT([&] { read_versioned(&given, "options"); },
                fails_with(concat("options has a struct_size of ", size)));
  }
}

}  // namespace
}  // namespace roundel
