#include "net/bootstrap/slurm.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <vector>

#include "base/error.h"
#include "net/authentication.h"

namespace roundel::net {
namespace {

/// Below Linux's range of ephemeral ports.
constexpr std::size_t kFirstPort = 20'000;
constexpr std::size_t kPorts = 10'000;
constexpr std::size_t kTries = 3;
/// Every rank looks up each candidate and keeps trying it, so a large job cannot try all its hosts.
constexpr std::size_t kMaxListedHosts = 16;

/// Appends the names that a pattern such as "rack[2,4]-n[07-09]" stands for, up to the limit.
void expand(std::string_view pattern, std::vector<std::string>& hosts) {
  const std::size_t open = pattern.find('[');
  if (open == std::string_view::npos) {
    if (hosts.size() < kMaxListedHosts) hosts.emplace_back(pattern);
    return;
  }
  const std::size_t close = pattern.find(']', open);
  for (const std::string& range : split(pattern.substr(open + 1, close - open - 1), ',')) {
    const std::string digits = range.substr(0, range.find('-'));
    const auto first = parse_number<std::uint64_t>(digits);
    const auto last = parse_number<std::uint64_t>(range.substr(range.find('-') + 1));
    if (!first || !last || close == std::string_view::npos) {
      throw invalid_argument("\"", pattern, "\" is not a list of Slurm's nodes");
    }
    for (auto number = *first; number <= *last && hosts.size() < kMaxListedHosts; ++number) {
      std::string text = to_text(number);
      text.insert(0, digits.size() - std::min(digits.size(), text.size()), '0');
      expand(concat(pattern.substr(0, open), text, pattern.substr(close + 1)), hosts);
    }
  }
}

/// Returns the first hosts of a list like "node[07-09,12],gpu1".
std::vector<std::string> first_hosts(std::string nodes) {
  bool in_brackets = false;
  for (char& letter : nodes) {
    if (letter == '[' || letter == ']') in_brackets = letter == '[';
    if (letter == ',' && !in_brackets) letter = ' ';
  }
  std::vector<std::string> hosts;
  for (const std::string& pattern : split(nodes, ' ')) expand(pattern, hosts);
  return hosts;
}

/// The first entry of srun's hostfile, without a count such as "*4". Empty if there is none.
std::string first_hostfile_entry(const Environment& environment) {
  std::ifstream file(environment.text("SLURM_HOSTFILE"));
  for (std::string line; std::getline(file, line);) {
    line = trimmed(line.substr(0, line.find_first_of("#*")));
    if (!line.empty()) return line;
  }
  return "";
}

/// Slurm does not tell a task where the others run. Rank 0 is on the first host of the step's list,
/// except with an arbitrary distribution or in a heterogeneous job: the list ignores their order.
std::vector<std::string> candidate_hosts(const Environment& environment) {
  std::vector<std::string> hosts = first_hosts(environment.text("SLURM_STEP_NODELIST"));
  if (hosts.empty()) {
    throw invalid_argument("SLURM_STEP_NODELIST is not set, although srun's other variables are");
  }
  if (!environment.text("SLURM_DISTRIBUTION").starts_with("arbitrary")) hosts.resize(1);
  // The versions of Slurm differ in their name for the first component of a heterogeneous job.
  for (const std::string& hint :
       {environment.text("SLURM_JOB_NODELIST_PACK_GROUP_0"),
        environment.text("SLURM_JOB_NODELIST_HET_GROUP_0"), first_hostfile_entry(environment)}) {
    const std::vector<std::string> named = first_hosts(hint);
    if (named.empty()) continue;
    std::erase(hosts, named.front());
    hosts.insert(hosts.begin(), named.front());
  }
  return hosts;
}

/// Ranks may race here. link() is atomic, so all of them read the winner's complete file.
void create_key(const std::filesystem::path& path) {
  const auto failure = [&] {
    return errno_error(concat("create ", path.string(), ", which ROUNDEL_JOB_TOKEN would replace"));
  };
  const std::string temporary = concat(path.string(), ".", random_token());
  const File file(::open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file) throw failure();
  const bool exists = write_all(file.get(), random_token()) && ::fsync(file.get()) == 0 &&
                      (::link(temporary.c_str(), path.c_str()) == 0 || errno == EEXIST);
  const Error error = failure();
  ::unlink(temporary.c_str());
  if (!exists) throw Error(error);
}

}  // namespace

std::string slurm_address(const Environment& environment, std::string_view step) {
  const std::vector<std::string> hosts = candidate_hosts(environment);
  const std::string own = environment.text("SLURMD_NODENAME");
  if (environment.text("SLURM_PROCID") == "0" && !own.empty() &&
      std::ranges::count(hosts, own) == 0) {
    throw invalid_argument("srun has put rank 0 on ", own,
                           ", but the other ranks look for it only on ", join(hosts, ", "),
                           ". Give all ranks ROUNDEL_RENDEZVOUS=", own,
                           ":<a free port> and the same secret ROUNDEL_JOB_TOKEN");
  }
  std::vector<Endpoint> endpoints;
  for (std::size_t attempt = 0; attempt < kTries; ++attempt) {
    const std::size_t port = kFirstPort + std::hash<std::string>()(concat(step, attempt)) % kPorts;
    for (const std::string& host : hosts) {
      endpoints.push_back({host, static_cast<std::uint16_t>(port)});
    }
  }
  return join(endpoints, ",");
}

std::string user_key(const Environment& environment) {
  const auto home = environment.find("HOME");
  if (!home) throw invalid_argument("under srun on several hosts, set HOME or ROUNDEL_JOB_TOKEN");
  const auto path = std::filesystem::path(home->value) / ".roundel-key";
  std::string key;
  if (std::ifstream(path) >> key) return key;
  create_key(path);
  if (std::ifstream(path) >> key) return key;
  throw invalid_argument(path.string(), " is empty or cannot be read. Delete it");
}

}  // namespace roundel::net
