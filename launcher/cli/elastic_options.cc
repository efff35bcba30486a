#include "launcher/cli/elastic_options.h"

#include <algorithm>
#include <climits>

#include "base/error.h"
#include "base/limits.h"

namespace roundel::launcher {
namespace {

constexpr const char* kElasticGroup = "Elastic jobs, which the first two of these make";
constexpr Duration kDefaultElasticTimeout = std::chrono::seconds(600);

std::optional<Variable> last_value(const CLI::App& parser, const std::string& flag) {
  if (parser.count(flag) == 0) return std::nullopt;
  return Variable{flag, parser.get_option(flag)->results().back()};
}

Timeout read_elastic_timeout(const CLI::App& parser) {
  auto given = last_value(parser, "--elastic-timeout");
  if (!given) given = Environment::current().setting("ELASTIC_TIMEOUT");
  return given ? given->timeout() : kDefaultElasticTimeout;
}

std::optional<Cooldown> read_cooldown(const CLI::App& parser) {
  const std::string flag = "--blacklist-cooldown-range";
  if (parser.count(flag) == 0) return std::nullopt;
  const std::vector<std::string>& words = parser.get_option(flag)->results();
  const Timeout shortest = timeout_from_seconds(Variable{flag, words.end()[-2]}.number());
  const Timeout longest = timeout_from_seconds(Variable{flag, words.back()}.number());
  if (!shortest || !longest || *shortest == Duration() || *shortest > *longest) {
    throw invalid_argument(flag, " takes two times in seconds, with 0 < MIN <= MAX");
  }
  return Cooldown{*shortest, *longest};
}

}  // namespace

void declare_elastic_options(CLI::App& parser) {
  parser.option_defaults()->group(kElasticGroup);
  const auto value = [&](const char* flags, const char* placeholder, const char* help) {
    return parser.add_option(flags)->description(help)->type_name(placeholder)->expected(1);
  };
  value("--host-discovery-script", "COMMAND", "Runs each second, and prints HOST[:SLOTS] lines");
  value("--min-np,--min-num-proc", "N", "Train with as few workers as this (-np)");
  value("--max-np,--max-num-proc", "N", "Take no more workers than this (all slots)");
  value("--slots-per-host,--slots", "N", "For a host that the script gives no number (1)");
  value("--elastic-timeout", "SECONDS", "How long to wait for enough workers (600)");
  value("--reset-limit", "N", "Fail rather than change the ranks more often than this");
  value("--blacklist-cooldown-range", "SECONDS", "Retry a failed host after MIN, doubling to MAX")
      ->expected(2);
}

std::optional<ElasticOptions> read_elastic_options(const CLI::App& parser, Rank ranks,
                                                   std::vector<std::string>& warnings) {
  const auto script = last_value(parser, "--host-discovery-script");
  if (!script && parser.count("--min-np") == 0) {
    for (const CLI::Option* option : parser.get_options()) {
      if (option->get_group() != kElasticGroup || option->count() == 0) continue;
      warnings.push_back(concat("--", option->get_lnames().front(),
                                " has no effect without --min-np or --host-discovery-script"));
    }
    return std::nullopt;
  }
  if (script && trimmed(script->value).empty()) throw invalid_argument(script->name, " is empty");

  const auto count = [&](const std::string& flag, Rank fallback) {
    const auto given = last_value(parser, flag);
    return given ? static_cast<Rank>(given->integer(1, limits::kRanks)) : fallback;
  };
  const Rank min_workers = count("--min-np", ranks);
  ElasticOptions elastic{.initial_slots = std::max(ranks, min_workers),
                         .min_workers = min_workers,
                         .max_workers = count("--max-np", limits::kRanks),
                         .discovery_script = script ? script->value : "",
                         .slots = count("--slots-per-host", 1),
                         .timeout = read_elastic_timeout(parser),
                         .cooldown = read_cooldown(parser)};
  if (elastic.max_workers < elastic.initial_slots) {
    throw invalid_argument("--max-np is ", elastic.max_workers, ", which is less than ",
                           min_workers > ranks ? "--min-np" : "-np");
  }
  if (const auto limit = last_value(parser, "--reset-limit")) {
    elastic.max_resets = static_cast<int>(limit->integer(0, INT_MAX));
  }
  return elastic;
}

}  // namespace roundel::launcher
