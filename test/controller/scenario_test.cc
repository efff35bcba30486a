// The coordinator's decisions and error messages, in fixed scenarios.

#include <gmock/gmock.h>

#include "controller/client.h"
#include "controller/codec.h"
#include "controller/coordinator.h"

namespace roundel {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

Descriptor allreduce(std::string name, Shape shape = {1}) {
  return {.name = std::move(name), .tensors = {{DType::float32, std::move(shape)}}};
}

class Scenario : public testing::Test {
 protected:
  static Settings settings() {
    Settings settings;
    settings.fusion_threshold = 100;
    return settings;
  }

  OperationId ask(Rank rank, const Descriptor& descriptor) {
    const OperationId id{++tickets_[rank]};
    coordinator.receive(rank, Request{id, std::make_shared<Descriptor>(descriptor)}, now_);
    return id;
  }
  void all_ask(const Descriptor& descriptor) {
    for (Rank rank = 0; rank < 4; ++rank) ask(rank, descriptor);
  }
  void block(Rank rank, const Descriptor& descriptor) {
    coordinator.receive(rank, Blocked{ask(rank, descriptor)}, now_);
  }

  /// Returns the warnings.
  std::vector<std::string> pass(std::chrono::seconds time, std::optional<Rank> silent = {}) {
    std::vector<std::string> warnings;
    for (const Duration end = now_ + time; now_ < end;) {
      now_ += 1s;
      for (Rank rank = 0; rank < 4; ++rank) {
        if (rank != silent) coordinator.receive(rank, Heartbeat{}, now_);
      }
      if (auto warning = coordinator.tick(now_)) warnings.push_back(*warning);
    }
    return warnings;
  }

  /// The batches, as lists of operation ids, and the errors sent to `rank` since the last call.
  std::vector<std::string> news(Rank rank) {
    for (const auto& [to, message] : coordinator.take_messages()) {
      if (const auto* batch = std::get_if<Batch>(&message)) {
        std::vector<std::uint64_t> ids;
        for (const OperationId id : batch->ids) ids.push_back(static_cast<std::uint64_t>(id));
        news_[to].push_back(bracketed(ids));
      }
      if (const auto* no = std::get_if<Rejection>(&message))
        news_[to].emplace_back(no->error.what());
      if (const auto* halt = std::get_if<Halt>(&message))
        news_[to].emplace_back(halt->error.what());
    }
    return std::exchange(news_[rank], {});
  }

  Coordinator coordinator{Topology({"node1", "node1", "node2", "node7"}), SetRegistry(4),
                          settings()};

 private:
  Duration now_{};
  std::map<Rank, std::uint64_t> tickets_;
  std::map<Rank, std::vector<std::string>> news_;
};

TEST_F(Scenario, FusesWhatIsAlikeUpToTheThreshold) {
  Descriptor other_op = allreduce("max");
  other_op.reduction.op = ReduceOp::max;
  for (const Descriptor& descriptor : {allreduce("a", {10}), other_op, allreduce("b", {15}),
                                       allreduce("c", {1}), allreduce("large", {1000})}) {
    all_ask(descriptor);
  }
  EXPECT_THAT(news(2), ElementsAre("[1, 3]", "[2]", "[4]", "[5]"));
}

TEST_F(Scenario, SaysWhoGaveWhat) {
  for (const Rank rank : {0, 1, 2}) ask(rank, allreduce("fc1.weight", {256, 784}));
  ask(3, allreduce("fc1.weight", {128, 784}));
  EXPECT_THAT(news(0), ElementsAre("shapes differ: ranks 0-2 gave [256, 784], "
                                   "rank 3 (node7) gave [128, 784]"));
}

TEST_F(Scenario, NamesTheTensorOfAGroupThatDiffers) {
  Descriptor group{.kind = Kind::allgather, .tensors = {{DType::int8, {1}}, {DType::int8, {1, 2}}}};
  for (const Rank rank : {0, 1, 2}) ask(rank, group);
  group.tensors = {{DType::int8, {5}}, {DType::int8, {1}}};
  ask(3, group);
  EXPECT_THAT(news(0), ElementsAre(testing::StartsWith("tensor 2 of 2: shapes differ")));
}

TEST_F(Scenario, WarnsOnceOfAStallAndEndsItAtTheDeadline) {
  for (const Rank rank : {0, 2}) ask(rank, allreduce("x"));
  EXPECT_THAT(pass(59s), IsEmpty());
  EXPECT_THAT(pass(1740s),
              ElementsAre("stalled for 60 s: ranks 1, 3 have not called allreduce \"x\""));
  EXPECT_THAT(news(0), IsEmpty());
  pass(1s);
  EXPECT_THAT(news(0), ElementsAre(HasSubstr("ranks 1, 3 did not call it within 1800 s")));
  ask(1, allreduce("x"));
  EXPECT_THAT(news(1), ElementsAre(HasSubstr("did not call it within")));
}

TEST_F(Scenario, KeepsARetryApartFromTheAttemptThatTimedOut) {
  coordinator.receive(0, Cancel{ask(0, allreduce("x")), "its timeout passed"}, {});
  ask(0, allreduce("x"));
  for (const Rank rank : {1, 2, 3, 1, 2, 3}) ask(rank, allreduce("x"));
  for (const Rank rank : {0, 3}) {
    EXPECT_THAT(news(rank), ElementsAre(HasSubstr("ranks 1-3 had not called it"), "[2]"));
  }
}

TEST_F(Scenario, TellsASlowRankFromADeadlock) {
  for (const Rank rank : {0, 1, 2}) block(rank, allreduce("a"));
  pass(50s);
  EXPECT_THAT(news(0), IsEmpty());

  block(3, {.kind = Kind::barrier});
  pass(9s);
  EXPECT_THAT(news(0), IsEmpty());
  pass(1s);
  EXPECT_THAT(news(3),
              ElementsAre(HasSubstr("ranks 0-2 wait in allreduce \"a\" for rank 3 (node7); "
                                    "rank 3 (node7) waits in barrier for ranks 0-2")));
}

TEST_F(Scenario, SeesNoDeadlockWhileAnotherThreadOfARankCanGoOn) {
  block(0, allreduce("a"));
  block(1, allreduce("b"));
  block(0, allreduce("c"));
  ask(1, allreduce("c"));
  pass(50s);
  EXPECT_THAT(news(0), IsEmpty());
}

TEST_F(Scenario, TellsAFrozenRankFromADeadlock) {
  for (const Rank rank : {0, 1, 2}) block(rank, allreduce("a"));
  block(3, allreduce("b"));
  pass(60s, 3);
  EXPECT_THAT(news(0), IsEmpty());
  pass(1s, 3);
  EXPECT_THAT(news(0), ElementsAre(HasSubstr("rank 3 (node7) froze")));
}

TEST_F(Scenario, NamesBothEndsOfALostLinkOnceThePeerProvesToBeRunning) {
  coordinator.receive(2, LinkLost{3, "it is silent"}, {});
  EXPECT_THAT(news(0), IsEmpty());
  pass(1s);
  EXPECT_THAT(
      news(0),
      ElementsAre(HasSubstr("rank 2 (node2) lost its link to rank 3 (node7): it is silent")));
}

TEST_F(Scenario, TellsAFrozenRankFromALostLink) {
  coordinator.receive(2, LinkLost{3, "it is silent"}, {});
  pass(61s, 3);
  EXPECT_THAT(news(0), ElementsAre(HasSubstr("rank 3 (node7) froze")));
}

TEST_F(Scenario, ForgivesALinkThatWasSilentOnlyWhileItsPeerWasStopped) {
  pass(45s, 3);
  coordinator.receive(2, LinkLost{3, "it is silent"}, 45s);
  pass(5s);
  EXPECT_THAT(news(0), IsEmpty());
}

TEST(Coordinator, SendsEqualRowCountsInSpaceThatDoesNotGrowWithTheRanks) {
  constexpr Rank kRanks = 1000;
  for (const Kind kind : {Kind::allgather, Kind::alltoall}) {
    Coordinator coordinator(Topology(std::vector<std::string>(kRanks, "host")), SetRegistry(kRanks),
                            {});
    const auto descriptor = std::make_shared<Descriptor>(
        Descriptor{.kind = kind, .tensors = {{DType::int8, {kind == Kind::alltoall ? 7000 : 7}}}});
    if (kind == Kind::alltoall) descriptor->splits.assign(kRanks, 7);
    for (const Rank rank : ranks_below(kRanks)) {
      coordinator.receive(rank, Request{OperationId{1}, descriptor}, {});
    }
    const Batch batch = std::get<Batch>(coordinator.take_messages().back().message);
    EXPECT_LT(wire::encode(batch).size(), 16U);
    EXPECT_EQ(batch.rows.expand(), std::vector<std::int64_t>(kRanks, 7));
  }
}

TEST(VoteTerms, AreRarelyBegunWhileNoneAgreesOnAnything) {
  VoteTerms terms;
  std::uint32_t term = kFirstTerm;
  for (int batch = 0; batch < 1'000'000; ++batch) {
    terms.on_exit({{.term = term}});
    term = terms.on_idle().value_or(TermBegin{term}).term;
  }
  EXPECT_THAT(term, testing::AllOf(testing::Gt(10U), testing::Lt(100U)));
}

TEST(ControllerClient, SucceedsInAChangeOfSetsThatCrossesItsOwnAbort) {
  ControllerClient client(Topology({"a", "b"}), SetRegistry(2), std::nullopt);
  const Error error(ErrorCode::aborted, "abort");
  const auto change =
      std::make_shared<Descriptor>(Descriptor{.kind = Kind::add_set, .members = {0}});
  client.submit({OperationId{1}, change});
  client.submit({OperationId{2}, change});
  client.abort(error);
  client.take_actions();

  client.receive(SetChange{OperationId{1}, Kind::add_set, {0}}, {});
  client.receive(Abort{error}, {});
  const std::vector<Action> actions = client.take_actions();
  ASSERT_EQ(actions.size(), 2U);
  EXPECT_EQ(std::get<Finish>(actions[0]).id, OperationId{1});
  EXPECT_THAT(std::get<Fail>(actions[1]).ids, ElementsAre(OperationId{2}));
}

TEST(ControllerClient, RunsAVotedBurstThatAShutdownNoticeHasOvertaken) {
  ControllerClient client(Topology({"a", "a"}), SetRegistry(2), std::nullopt, /*uses_votes=*/true);
  client.submit({OperationId{1}, std::make_shared<Descriptor>(allreduce("voted"))});
  std::vector<Request> ballot;
  ASSERT_TRUE(client.begin_vote({kFirstTerm}, ballot));
  client.submit({OperationId{2}, std::make_shared<Descriptor>(allreduce("later"))});
  EXPECT_THAT(client.take_messages(), IsEmpty());

  client.receive(ShutdownNotice{{ErrorCode::peer, "rank 0 left"}}, {});
  client.finish_vote(1, {Batch{.ids = {OperationId{1}}}}, {});
  const std::vector<Action> actions = client.take_actions();
  ASSERT_EQ(actions.size(), 3U);
  EXPECT_THAT(std::get<Batch>(actions[0]).ids, ElementsAre(OperationId{1}));
  EXPECT_THAT(std::get<Fail>(actions[1]).ids, ElementsAre(OperationId{2}));
}

TEST(ControllerClient, DoesNotLetAnOldVoteActionOvertakeABatch) {
  ControllerClient client(Topology({"a", "b"}), SetRegistry(2), std::nullopt, /*uses_votes=*/true);
  client.submit({OperationId{1}, std::make_shared<Descriptor>(allreduce("coordinated"))});
  const Vote old_action = std::get<Vote>(client.take_actions().at(0));
  client.receive(TermEnd{{kFirstTerm}}, {});
  client.receive(Batch{.ids = {OperationId{1}}}, {});
  client.receive(TermBegin{kFirstTerm + 1}, {});
  client.submit({OperationId{2}, std::make_shared<Descriptor>(allreduce("voted"))});

  const std::vector<Action> actions = client.take_actions();
  ASSERT_EQ(actions.size(), 2U);
  std::vector<Request> ballot;
  EXPECT_FALSE(client.begin_vote(old_action, ballot));
  EXPECT_TRUE(client.begin_vote(std::get<Vote>(actions[1]), ballot));
}

TEST(RankMessageCodec, ShrinksARepeatedDescriptorAndNoticesAChange) {
  RankMessageEncoder encoder(2);
  RankMessageDecoder decoder;
  const auto round_trip = [&](const Descriptor& descriptor) {
    wire::Bytes bytes;
    wire::Writer out(bytes);
    encoder.encode(Request{OperationId{1}, std::make_shared<Descriptor>(descriptor)}, out);
    wire::Reader in(bytes);
    EXPECT_EQ(*std::get<Request>(decoder.decode(in)).descriptor, descriptor);
    return bytes.size();
  };
  const std::size_t whole = round_trip(allreduce("a"));
  EXPECT_EQ(round_trip(allreduce("a")), 5U);
  EXPECT_EQ(round_trip(allreduce("a", {2})), whole);
  EXPECT_EQ(round_trip(allreduce("b")), whole);
  EXPECT_EQ(round_trip(allreduce("a")), whole) << "it should have been evicted";
}

}  // namespace
}  // namespace roundel
