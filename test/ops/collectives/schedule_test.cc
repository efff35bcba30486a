#include "ops/collectives/schedule.h"

#include <gmock/gmock.h>

#include <set>
#include <vector>

namespace roundel {
namespace {

constexpr Schedule::Endpoint kNobody{.host = 1000};

/// Follows the schedules of all hosts, and tracks whose inputs each part holds.
class ScheduleRun {
 public:
  ScheduleRun(Algorithm make, std::size_t hosts) {
    for (std::size_t host = 0; host < hosts; ++host) {
      schedules_.push_back(make(host, hosts));
      parts_.emplace_back(schedules_.front().parts, Part{.inputs = {host}});
    }
    for (std::size_t step = 0; step < schedules_.front().steps.size(); ++step) {
      const auto before = parts_;
      for (std::size_t host = 0; host < hosts; ++host) take_step(before, host, step);
    }
  }

  void expect_complete() const {
    for (const std::vector<Part>& parts : parts_) {
      for (const Part& part : parts) {
        EXPECT_EQ(part.inputs.size(), parts_.size());
        EXPECT_EQ(part.completions, 1);
      }
    }
  }

 private:
  struct Part {
    std::set<std::size_t> inputs;
    int completions = 0;
    bool is_fresh = true;
  };

  void take_step(const std::vector<std::vector<Part>>& before, std::size_t host, std::size_t step) {
    const Schedule::Step& own = schedules_[host].steps.at(step);
    const auto to = own.to;
    const auto from = own.from;
    const auto effect = own.effect;
    if (to) {
      check_use(*to, effect, before[host], parts_[host]);
      EXPECT_EQ(schedules_[to->host].steps[step].from.value_or(kNobody).host, host);
      EXPECT_LE(to->parts, schedules_[host].parts_per_message);
    }
    if (!from) return;
    check_use(*from, effect, before[host], parts_[host]);
    const Schedule::Endpoint sent = schedules_[from->host].steps[step].to.value_or(kNobody);
    ASSERT_EQ(std::tie(sent.host, sent.first_part, sent.parts),
              std::tie(host, from->first_part, from->parts));
    for (std::size_t i = sent.first_part; i < sent.first_part + sent.parts; ++i) {
      apply(effect, before[from->host][i], parts_[host][i]);
    }
  }

  static void check_use(const Schedule::Endpoint& used, Schedule::Effect effect,
                        const std::vector<Part>& before, std::vector<Part>& after) {
    if (effect == Schedule::Effect::replace && !used.is_fresh) return;
    for (std::size_t i = used.first_part; i < used.first_part + used.parts; ++i) {
      EXPECT_EQ(used.is_fresh, before.at(i).is_fresh);
      after[i].is_fresh = false;
    }
  }

  static void apply(Schedule::Effect effect, Part received, Part& own) {
    if (effect == Schedule::Effect::replace) {
      own = received;
      return;
    }
    own.inputs.merge(received.inputs);
    EXPECT_THAT(received.inputs, testing::IsEmpty()) << "these inputs were added twice";
    own.completions += received.completions + (effect == Schedule::Effect::complete ? 1 : 0);
  }

  std::vector<Schedule> schedules_;
  std::vector<std::vector<Part>> parts_;
};

TEST(AllreduceSchedule, GivesEveryHostEachInputExactlyOnce) {
  for (const Algorithm make : {recursive_doubling, halving_and_doubling, ring}) {
    for (std::size_t hosts = 2; hosts <= 19; ++hosts) {
      SCOPED_TRACE(hosts);
      ScheduleRun(make, hosts).expect_complete();
    }
  }
}

TEST(AllreduceSchedule, HasFewStepsForSmallTensorsAndIsARingForLargeOnes) {
  EXPECT_EQ(choose_algorithm(64, 1024), &recursive_doubling);
  EXPECT_EQ(choose_algorithm(64, std::size_t{1} << 20), &halving_and_doubling);
  EXPECT_EQ(choose_algorithm(64, std::size_t{128} << 20), &ring);
}

}  // namespace
}  // namespace roundel
