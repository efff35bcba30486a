#include <gmock/gmock.h>

#include <future>

#include "runtime/store/server.h"

namespace roundel::store {
namespace {

Value text(std::size_t size) {
  return {ValueKind::text, {DType::uint8, {static_cast<std::int64_t>(size)}}, wire::Bytes(size)};
}

TEST(StoreTable, AnswersWaitingGetsExceptCancelledOnes) {
  Table table;
  EXPECT_TRUE(table.apply(1, {.id = 5, .verb = Verb::get, .key = "k"}).empty());
  EXPECT_TRUE(table.apply(2, {.id = 5, .verb = Verb::get, .key = "k"}).empty());
  EXPECT_FALSE(table.apply(1, {.id = 5, .verb = Verb::cancel}).at(0).value);
  const auto answers = table.apply(0, {.verb = Verb::set, .key = "k", .value = text(3)});
  ASSERT_EQ(answers.size(), 2U);
  EXPECT_EQ(answers[1].to, 2);
  EXPECT_THAT(answers[1].value, testing::Pointee(text(3)));
}

TEST(StoreServer, RunsLongCommandsElsewhereInOrderAndSharesTheValue) {
  std::promise<void> returned;
  std::promise<void> done;
  std::vector<net::BulkMessage> replies;
  Server server(Topology({"a", "a", "a", "a"}), [&](Rank /*to*/, net::BulkMessage reply) {
    // This would never end if the caller ran the long command, or waited for it.
    if (replies.empty()) returned.get_future().wait();
    replies.push_back(std::move(reply));
    if (replies.size() == 3) done.set_value();
  });
  const Value large = text(100'000);
  server.serve(1, wire::encode(Command{.id = 7, .verb = Verb::get, .key = "k"}));
  server.serve(2, wire::encode(Command{.verb = Verb::set, .key = "k", .value = large}));
  server.serve(3, wire::encode(Command{.id = 8, .verb = Verb::get, .key = "k"}));
  returned.set_value();
  done.get_future().wait();

  EXPECT_EQ(replies[0].joined(), wire::encode(Reply{.id = 7, .value = large}));
  EXPECT_EQ(replies[1].joined(), wire::encode(Reply{.changed = true}));
  EXPECT_EQ(id_of(replies[2].head), 8U);
  EXPECT_EQ(replies[2].body, replies[0].body);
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
  EXPECT_THAT(table.apply(0, {.verb = Verb::get, .key = "a"}).at(0).value,
              testing::Pointee(text(1500)));

  EXPECT_FALSE(apply(Verb::set, "b", text(1000)).changed);
  EXPECT_TRUE(apply(Verb::erase, "a").changed);
  EXPECT_TRUE(apply(Verb::set, "b", text(1000)).changed);
}

}  // namespace
}  // namespace roundel::store
