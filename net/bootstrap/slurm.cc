#include "net/bootstrap/slurm.h"

#include <fcntl.h>
#include <unistd.h>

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

std::string first_host(std::string_view nodes) {
  std::string host;
  bool in_range = false;
  bool in_first_number = false;
  for (const char letter : nodes) {
    if (letter == '[' || letter == ']') {
      in_range = in_first_number = letter == '[';
    } else if (in_range && (letter == '-' || letter == ',')) {
      in_first_number = false;
    } else if (letter == ',') {
      break;
    } else if (!in_range || in_first_number) {
      host += letter;
    }
  }
  return host;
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

std::string slurm_address(std::string_view nodes, std::string_view step) {
  std::vector<Endpoint> endpoints;
  for (std::size_t attempt = 0; attempt < kTries; ++attempt) {
    const std::size_t port = kFirstPort + std::hash<std::string>()(concat(step, attempt)) % kPorts;
    endpoints.push_back({first_host(nodes), static_cast<std::uint16_t>(port)});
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
