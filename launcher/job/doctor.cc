#include "launcher/job/doctor.h"

#include <unistd.h>

#include <filesystem>

#include "base/error.h"
#include "launcher/common/processes.h"

namespace roundel::launcher {
namespace {

/// The Python of the job's command, or else the one into which this program was installed.
std::string python_to_examine(const std::vector<std::string>& command) {
  const std::filesystem::path program = command.empty() ? "" : command.front();
  if (program.filename().string().starts_with("python")) return program;
  const auto sibling = std::filesystem::path(own_program()).replace_filename("python3");
  return ::access(sibling.c_str(), X_OK) == 0 ? sibling.string() : "python3";
}

}  // namespace

void become_doctor(const Options& options) {
  const std::string python = python_to_examine(options.command);
  const char* const trial = "import roundel._doctor; print('has a doctor', roundel.__version__)";
  const std::string answer = output_of({python, "-c", trial}, Environment::current().values());
  if (answer.find("has a doctor " ROUNDEL_VERSION "\n") == std::string::npos) {
    throw Error(ErrorCode::system,
                concat(python, " cannot import Roundel " ROUNDEL_VERSION ", which --doctor needs. ",
                       "Install it there, or name another Python after the flags"));
  }

  std::string hosts;
  for (const Host& host : options.hosts) hosts += concat(host.slots, " ", host.destination, "\n");
  std::vector<std::string> words{python, "-m", "roundel._doctor", python, hosts, own_program()};
  words.insert(words.end(), options.doctor_flags.begin(), options.doctor_flags.end());
  if (options.elastic) words.emplace_back("--gloo");  // An elastic job never uses MPI.
  replace_process(std::move(words));
}

}  // namespace roundel::launcher
