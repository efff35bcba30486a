#include "launcher/membership_service.h"

#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <string>

#include "base/non_movable.h"
#include "base/overloaded.h"
#include "launcher/elastic/host_state.h"
#include "launcher/elastic/membership.h"

namespace roundel::launcher {
namespace {

class MembershipService : NonMovable {
 public:
  using Json = nlohmann::ordered_json;

  MembershipService(const ElasticOptions& limits, Timeout start_timeout)
      : limits_(limits), membership_(limits, start_timeout) {}

  Json answer(const Json& event) {
    now_ = Clock::now() - began_;
    apply(event);
    Json actions = Json::array();
    for (const Membership::Action& action : membership_.take_actions()) perform(action, actions);
    Json blacklisted = Json::array();
    for (const auto& [name, host] : hosts_) {
      if (now_ < host.blacklisted_until) blacklisted.push_back(name);
    }
    const std::optional<Cause>& failure = membership_.failure();
    return {{"actions", actions},
            {"blacklisted", blacklisted},
            {"members", membership_.members()},
            {"epoch", membership_.epoch()},
            {"accepts_workers", membership_.accepts_workers()},
            {"is_over", membership_.is_over()},
            {"failure", failure ? Json(failure->message) : Json()},
            {"culprit", failure && failure->rank ? Json(*failure->rank) : Json()}};
  }

 private:
  void apply(const Json& event) {
    const std::string kind = event.at("kind");
    if (kind == "advance") return advance(event.at("unwanted"), event.at("expects_more"));
    const WorkerId id = event.at("worker");
    const std::string text = event.at("text");
    if (kind == "add") {
      HostState& host = hosts_[text];
      host.host.destination = text;
      host_of_.emplace(id, &host);
      membership_.add(id, text, event.at("slot"));
    } else if (kind == "report") {
      if (const auto report = Report::parse(text)) membership_.handle_report(id, *report, now_);
    } else {
      using enum Membership::Outcome;
      const std::map<std::string, Membership::Outcome> outcomes{
          {"success", success}, {"error", error}, {"killed", killed}};
      membership_.remove_worker(id, outcomes.at(kind), text);
    }
  }

  void advance(const std::set<WorkerId>& unwanted, bool expects_more) {
    for (const auto& [id, host] : host_of_) {
      if (membership_.has(id)) membership_.set_wanted(id, !unwanted.contains(id));
    }
    membership_.advance(now_, expects_more);
  }

  void perform(const Membership::Action& action, Json& actions) {
    const auto add = [&](const char* kind, WorkerId worker, const std::string& text) {
      actions.push_back(Json::array({kind, worker, text}));
    };
    const Overloaded translate{
        [&](const Membership::Notify& each) { add("notify", each.worker, each.notice.encode()); },
        [&](Membership::BeginEpoch /*begin*/) { add("begin", 0, ""); },
        [&](const Membership::WorkerLost& loss) {
          const std::string ban = host_of_.at(loss.worker)->blacklist(now_, limits_.cooldown);
          if (!loss.description.empty()) add("print", 0, concat(loss.description, "; ", ban));
          add("stop", loss.worker, "");
        },
        [&](Membership::Release release) { add("stop", release.worker, ""); },
        [&](const Membership::Print& print) { add("print", 0, print.line); }};
    std::visit(translate, action);
  }

  const ElasticOptions& limits_;
  Membership membership_;
  Clock::time_point began_ = Clock::now();
  Duration now_{};
  std::map<std::string, HostState> hosts_;
  std::map<WorkerId, HostState*> host_of_;
};

}  // namespace

void serve_membership(const ElasticOptions& limits, Timeout start_timeout) {
  using Json = MembershipService::Json;
  MembershipService service(limits, start_timeout);
  for (std::string line; std::getline(std::cin, line);) {
    const Json answer = service.answer(Json::parse(line));
    std::cout << answer.dump(-1, ' ', false, Json::error_handler_t::replace) << '\n' << std::flush;
  }
}

}  // namespace roundel::launcher
