#include <algorithm>
#include <array>
#include <numeric>
#include <random>

#include "base/limits.h"
#include "base/settings.h"
#include "base/tensor_view.h"
#include "base/wire.h"
#include "test/support/errors.h"

namespace roundel {
namespace {

using namespace std::chrono_literals;

Settings settings_from(Environment::Values values) {
  return Settings::from(Environment(std::move(values)));
}

TEST(Settings, PreferRoundelsSpellingToHorovods) {
  const Settings settings = settings_from({{"HOROVOD_FUSION_THRESHOLD", "1"},
                                           {"ROUNDEL_FUSION_THRESHOLD", " 2\r"},
                                           {"HOROVOD_CPU_OPERATIONS", "MPI"},
                                           {"ROUNDEL_CPU_OPERATIONS", ""},
                                           {"ROUNDEL_PEER_TIMEOUT", "0"},
                                           {"HOROVOD_START_TIMEOUT", "0.25"},
                                           {"HOROVOD_STALL_CHECK_DISABLE", "1"}});
  EXPECT_EQ(settings.fusion_threshold, 2U);
  EXPECT_EQ(settings.transport, TransportKind::mpi);
  EXPECT_EQ(settings.peer_timeout, std::nullopt);
  EXPECT_EQ(settings.start_timeout, 250ms);
  EXPECT_EQ(settings.stall_deadline, std::nullopt);
  EXPECT_EQ(settings.deadlock_timeout, 10s);
}

TEST(Settings, AreRefusedByName) {
  const Environment::Values bad{
      {"ROUNDEL_FUSION_THRESHOLD", "64MB"}, {"HOROVOD_CACHE_CAPACITY", "-1"},
      {"ROUNDEL_PEER_TIMEOUT", "nan"},      {"ROUNDEL_START_TIMEOUT", "-3"},
      {"ROUNDEL_CPU_OPERATIONS", "ccl"},    {"HOROVOD_LOG_LEVEL", "loud"},
      {"ROUNDEL_DETERMINISTIC", "yes"},     {"ROUNDEL_STAGING_BYTES", "99999999999999999999"}};
  for (const auto& variable : bad) {
    EXPECT_THAT([&] { settings_from({variable}); },
                fails_with(concat(variable.first, " is \"", variable.second, "\"; it must be")));
  }
}

TEST(Wire, CarriesADescriptorAndRefusesEveryTruncation) {
  const Descriptor descriptor{.kind = Kind::alltoall,
                              .set = SetId{300},
                              .name = "naïve",
                              .tensors = {{DType::bfloat16, {1LL << 33, 0}}, {DType::int8, {}}},
                              .device = Device::cuda,
                              .reduction = {ReduceOp::product, -0.1, 1e300},
                              .root = 7,
                              .splits = {0, 1LL << 33},
                              .members = {1, 2}};
  wire::Bytes bytes;
  wire::Writer(bytes).write(descriptor);
  EXPECT_EQ(wire::Reader(bytes).read<Descriptor>(), descriptor);
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THAT([&] { wire::Reader(std::span(bytes).first(size)).read<Descriptor>(); },
                fails_with("malformed"));
  }
}

TEST(Wire, RefusesNumbersAndLengthsOutOfRange) {
  wire::Bytes bytes;
  wire::Writer(bytes).write(1ULL << 40U);
  EXPECT_THAT([&] { wire::Reader(bytes).read<Rank>(); }, fails_with("out of range"));
  EXPECT_THAT([&] { wire::Reader(bytes).read<std::vector<Rank>>(); }, fails_with("ends too early"));
  const wire::Bytes endless(11, std::byte{0xFF});
  EXPECT_THAT([&] { wire::Reader(endless).read<std::uint64_t>(); }, fails_with("out of range"));
}

struct Sample {
  struct Empty {};

  std::optional<Error> error;
  std::map<std::string, std::vector<int>> lists;
  std::variant<Empty, wire::Bytes, double> choice;

  static auto fields(auto& self) { return std::tie(self.error, self.lists, self.choice); }
};

TEST(Wire, CarriesTheFieldsOfAStruct) {
  const Sample sent{.error = Error(ErrorCode::peer, "lost", {1, 3}),
                    .lists = {{"", {}}, {"a", {0, 300}}},
                    .choice = wire::Bytes{std::byte{0}, std::byte{255}}};
  const auto received = wire::decode<Sample>(wire::encode(sent));
  const Error error = received.error.value_or(Error());
  EXPECT_EQ(error.code(), ErrorCode::peer);
  EXPECT_STREQ(error.what(), "lost");
  EXPECT_THAT(error.ranks(), testing::ElementsAre(1, 3));
  EXPECT_EQ(received.lists, sent.lists);
  EXPECT_EQ(std::get<wire::Bytes>(received.choice), std::get<wire::Bytes>(sent.choice));

  wire::Bytes empty = wire::encode(Sample());
  EXPECT_FALSE(wire::decode<Sample>(empty).error);
  empty.back() = std::byte{3};
  EXPECT_THAT([&] { wire::decode<Sample>(empty); }, fails_with("out of range"));
}

TEST(Wire, RefusesADescriptorPastItsLimits) {
  const auto decoding = [](const Descriptor& descriptor) {
    return [=] { wire::decode<Descriptor>(wire::encode(descriptor)); };
  };
  EXPECT_THAT(decoding({.name = std::string(limits::kNameBytes + 1, 'a')}), fails_with("too long"));
  EXPECT_THAT(decoding({.tensors = std::vector<TensorType>(limits::kGroupTensors + 1)}),
              fails_with("too large"));
  EXPECT_THAT(decoding({.tensors = {{.shape = Shape(limits::kDimensions + 1, 1)}}}),
              fails_with("too many dimensions"));
  EXPECT_THAT(decoding({.reduction = {.prescale = std::numeric_limits<double>::infinity()}}),
              fails_with("not finite"));
}

TEST(Text, IsSplitTrimmedAndReplaced) {
  EXPECT_THAT(split(" a,,b c ,\t,d\r\n", ','), testing::ElementsAre("a", "b c", "d"));
  EXPECT_THAT(split("", ','), testing::IsEmpty());
  EXPECT_EQ(trimmed(" \t\r\n"), "");
  EXPECT_EQ(replaced(":::", "::", ":.:"), ":.::");
  EXPECT_EQ(lower_case("Node-É1"), "node-É1");
}

/// A random layout, and the place in memory of each of its bytes, worked out one by one.
struct Layout {
  explicit Layout(std::mt19937& random) {
    const auto below = [&](unsigned end) { return static_cast<std::int64_t>(random() % end); };
    type.dtype = std::array{DType::uint8, DType::float16, DType::float64, DType::complex128}.at(
        random() % 4);
    type.shape.resize(random() % 5);
    for (std::int64_t& extent : type.shape) extent = 1 + below(4);
    std::vector<std::size_t> order(type.shape.size());
    std::iota(order.rbegin(), order.rend(), 0);
    if (below(2) == 0) std::ranges::shuffle(order, random);

    strides.resize(order.size());
    size = static_cast<std::int64_t>(size_of(type.dtype));
    for (const std::size_t axis : order) {
      size += below(4) == 0 ? below(9) : 0;
      strides[axis] = below(5) == 0 ? -size : size;
      if (strides[axis] < 0) origin += size * (type.shape[axis] - 1);
      size *= type.shape[axis];
    }
  }

  [[nodiscard]] std::size_t place_of(std::size_t byte) const {
    auto element = static_cast<std::int64_t>(byte / size_of(type.dtype));
    std::int64_t place = origin;
    for (std::size_t axis = strides.size(); axis-- > 0; element /= type.shape[axis]) {
      place += element % type.shape[axis] * strides[axis];
    }
    return static_cast<std::size_t>(place) + byte % size_of(type.dtype);
  }

  TensorType type;
  std::vector<std::int64_t> strides;
  std::int64_t origin = 0;
  std::int64_t size = 0;
};

TEST(TensorView, ReadsAndWritesAnyRangeOfAnyLayout) {
  for (unsigned seed = 0; seed < 2000; ++seed) {
    std::mt19937 random(seed);
    const Layout layout(random);
    wire::Bytes memory(static_cast<std::size_t>(layout.size));
    const TensorView view(memory.data() + layout.origin, layout.type, layout.strides);
    const std::size_t offset = random() % layout.type.bytes();
    wire::Bytes written(random() % (layout.type.bytes() - offset + 1));
    for (std::byte& byte : written) byte = static_cast<std::byte>(1 + random() % 255);

    wire::Bytes expected = memory;
    for (std::size_t i = 0; i < written.size(); ++i) {
      expected[layout.place_of(offset + i)] = written[i];
    }
    view.write(offset, written);
    ASSERT_EQ(memory, expected) << "seed " << seed;
    wire::Bytes read(written.size());
    view.read(offset, read);
    ASSERT_EQ(read, written) << "seed " << seed;
  }
}

}  // namespace
}  // namespace roundel
