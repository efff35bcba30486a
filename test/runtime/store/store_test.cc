#include <gmock/gmock.h>

#include "runtime/store/table.h"

namespace roundel::store {
namespace {

Value text(std::size_t size) {
  return {ValueKind::text, {DType::uint8, {static_cast<std::int64_t>(size)}}, wire::Bytes(size)};
}

TEST(StoreTable, AnswersWaitingGetsExceptCancelledOnes) {
  Table table;
  EXPECT_TRUE(table.apply(1, {.id = 5, .verb = Verb::get, .key = "k"}).empty());
  EXPECT_TRUE(table.apply(2, {.id = 5, .verb = Verb::get, .key = "k"}).empty());
  EXPECT_FALSE(table.apply(1, {.id = 5, .verb = Verb::cancel}).at(0).reply.value);
  const auto answers = table.apply(0, {.verb = Verb::set, .key = "k", .value = text(3)});
  ASSERT_EQ(answers.size(), 2U);
  EXPECT_EQ(answers[1].to, 2);
  EXPECT_EQ(answers[1].reply.value, text(3));
}

TEST(StoreTable, RefusesToOverflowAndKeepsWhatItHad) {
  Table table(2000);
  const auto apply = [&](Verb verb, const char* key, std::optional<Value> value = {}) {
    return table.apply(0, {.verb = verb, .key = key, .value = std::move(value)}).at(0).reply;
  };
  EXPECT_TRUE(apply(Verb::set, "a", text(1000)).changed);
  EXPECT_TRUE(apply(Verb::set, "a", text(1500)).changed);
  const Reply refused = apply(Verb::set, "a", text(2000));
  EXPECT_THAT(refused.error ? refused.error->what() : "", testing::HasSubstr("store is full"));
  EXPECT_EQ(apply(Verb::get, "a").value, text(1500));

  EXPECT_FALSE(apply(Verb::set, "b", text(1000)).changed);
  EXPECT_TRUE(apply(Verb::erase, "a").changed);
  EXPECT_TRUE(apply(Verb::set, "b", text(1000)).changed);
}

}  // namespace
}  // namespace roundel::store
