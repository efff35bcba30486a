#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <string>

#include "launcher/common/protocol.h"

namespace roundel::launcher {

/// The folders for the files that Open MPI makes for one job on one host. Open MPI leaves those
/// behind when it is killed, under names that do not tell them from another job's.
struct MpiFolders {
  /// The launcher derives the same names, so that it can clean up after a local agent.
  MpiFolders(const JobSpec& spec, const Start& start) {
    const std::string name = concat(spec.socket_prefix.substr(1), "-", start.first_rank);
    const std::string temporary = Environment(spec.environment).text("TMPDIR");
    session = std::filesystem::path(temporary.empty() ? "/tmp" : temporary) / name;
    shared_memory = std::filesystem::path("/dev/shm") / (name + "-shm");
  }

  /// Returns false if the folder exists or cannot be made. Open MPI's default must then do.
  static bool create(const std::filesystem::path& folder) {
    return ::mkdir(folder.c_str(), S_IRWXU) == 0;
  }

  void remove() const {
    for (const std::filesystem::path* folder : {&session, &shared_memory}) {
      struct stat status{};
      if (::lstat(folder->c_str(), &status) != 0 || status.st_uid != ::geteuid()) continue;
      std::error_code ignored;
      std::filesystem::remove_all(*folder, ignored);
    }
  }

  std::filesystem::path session;
  std::filesystem::path shared_memory;
};

}  // namespace roundel::launcher
