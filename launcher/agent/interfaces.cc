#include "launcher/agent/interfaces.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <set>

#include "launcher/common/processes.h"

namespace roundel::launcher {
namespace {

using Names = std::set<std::string>;

/// Returns a list such as "eth0,ib0".
std::string interfaces_with(const std::vector<std::string>& addresses) {
  if (addresses.empty()) return "";
  Names names;
  for (const auto& [name, address] : net::interfaces()) {
    if (std::ranges::count(addresses, address.host()) != 0) names.insert(name);
  }
  return join(names, ",");
}

/// Returns the words outside the comments of lines such as "name = value" or "--mca name value".
/// A file that does not exist has none.
Names words_in(const std::vector<std::string>& paths) {
  Names words;
  for (const std::string& path : paths) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      line = replaced(replaced(line.substr(0, line.find('#')), "=", " "), "\t", " ");
      for (std::string& word : split(line, ' ')) words.insert(std::move(word));
    }
  }
  return words;
}

/// The folder of the site's files for Open MPI. Empty if it is unknown.
std::string site_folder(Environment::Values environment) try {
  // Loading the components would take most of the time.
  environment["OMPI_MCA_mca_base_component_disable_dlopen"] = "1";
  const std::string text =
      output_of({"ompi_info", "--path", "sysconfdir", "--parsable"}, std::move(environment));
  constexpr std::string_view kLabel = "path:sysconfdir:";
  return text.starts_with(kLabel) ? std::string(trimmed(text.substr(kLabel.size()))) : "";
} catch (const Error&) {
  return "";  // Some installations have mpirun but no ompi_info.
}

/// The names of the MCA parameters that are set on this host, among other words.
Names mca_names(const std::vector<std::string>& arguments, const Environment& environment) {
  const std::string home = environment.text("HOME");
  std::vector files{home + "/.openmpi/mca-params.conf", home + "/.prte/mca-params.conf"};
  if (const std::string site = site_folder(environment.values()); !site.empty()) {
    files.insert(files.end(), {site + "/openmpi-mca-params.conf", site + "/prte-mca-params.conf",
                               site + "/openmpi-mca-params-override.conf"});
  }
  const auto add_if_files = [&](std::string_view name, const std::string& value) {
    if (name.ends_with("param_files") || name.ends_with("-tune") || name.ends_with("-am")) {
      std::ranges::copy(split(replaced(value, ":", ","), ','), std::back_inserter(files));
    }
  };

  Names names(arguments.begin(), arguments.end());
  for (std::size_t index = 1; index < arguments.size(); ++index) {
    add_if_files(arguments[index - 1], arguments[index]);
  }
  for (const auto& [name, value] : environment.values()) {
    if (!name.starts_with("OMPI_MCA_") && !name.starts_with("PRTE_MCA_")) continue;
    names.insert(name.substr(std::string_view("OMPI_MCA_").size()));
    add_if_files(name, value);
  }
  names.merge(words_in(files));
  return names;
}

/// Open MPI refuses to have both parameters of such a pair set.
bool has_include_or_exclude(const Names& names, const std::string& prefix) {
  return names.contains(prefix + "_include") || names.contains(prefix + "_exclude");
}

/// These are the names of one pair in Open MPI 4 and 5.
bool has_daemon_interfaces(const Names& names) {
  return has_include_or_exclude(names, "oob_tcp") || has_include_or_exclude(names, "oob_tcp_if") ||
         has_include_or_exclude(names, "prte_if");
}

/// NCCL takes the home folder from the user database, and not from HOME.
std::string nccl_user_file(const Environment& environment) {
  if (const auto file = environment.find("NCCL_CONF_FILE")) return file->value;
  const passwd* const user = ::getpwuid(::getuid());  // NOLINT(concurrency-mt-unsafe): one thread.
  return user != nullptr ? concat(user->pw_dir, "/.nccl.conf") : "";
}

}  // namespace

MpiInterfaces mpi_interfaces(const Start& start, const Environment& environment) {
  const std::vector<std::string>& arguments = start.mpirun_arguments;
  MpiInterfaces chosen{.are_daemons_set_by_arguments =
                           has_daemon_interfaces({arguments.begin(), arguments.end()})};
  const std::string list = interfaces_with(start.route_addresses);
  if (list.empty()) return chosen;

  const Names names = mca_names(arguments, environment);
  if (!has_daemon_interfaces(names)) {
    chosen.daemons = {{"OMPI_MCA_oob_tcp_if_include", list}, {"PRTE_MCA_prte_if_include", list}};
    chosen.ranks = chosen.daemons;
  }
  if (has_include_or_exclude(names, "btl_tcp_if")) return chosen;
  chosen.ranks.emplace("OMPI_MCA_btl_tcp_if_include", list);
  if (!names.contains("btl_tcp_disable_family")) {
    const bool is_ipv6 = start.route_addresses.front().find(':') != std::string::npos;
    chosen.ranks.emplace("OMPI_MCA_btl_tcp_disable_family", is_ipv6 ? "4" : "6");
  }
  return chosen;
}

Environment::Values nccl_interfaces(const Start& start, const Environment& environment) {
  const std::string name = "NCCL_SOCKET_IFNAME";
  const std::string list = interfaces_with(start.route_addresses);
  if (list.empty() || environment.values().contains(name)) return {};
  if (words_in({nccl_user_file(environment), "/etc/nccl.conf"}).contains(name)) return {};
  // Without "=", NCCL takes the names as prefixes, and eth1 would also match eth10.
  return {{name, "=" + list}};
}

}  // namespace roundel::launcher
