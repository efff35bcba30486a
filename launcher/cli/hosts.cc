#include "launcher/cli/hosts.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <optional>
#include <set>
#include <sstream>
#include <utility>

#include "base/error.h"
#include "base/limits.h"
#include "launcher/cli/text_file.h"
#include "net/machine.h"

namespace roundel::launcher {
namespace {

Rank parse_slots(std::string_view text) {
  const auto slots = parse_number<Rank>(text);
  if (slots && *slots >= 0 && *slots <= static_cast<Rank>(limits::kRanks)) return *slots;
  throw invalid_argument("the slots must be a whole number from 0 to ", limits::kRanks, ", not \"",
                         text, "\"");
}

void check_name(const Host& host) {
  const auto is_allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view(".-_:%@").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  const std::string name = host.name();
  if (host.destination.starts_with('-') || name.starts_with('-')) {
    throw invalid_argument("a host cannot start with \"-\", which ssh would take for an option");
  }
  const bool is_bad_address =
      name.find(':') != std::string::npos && net::Endpoint{name}.literal().empty();
  if (name.empty() || is_bad_address || !std::ranges::all_of(host.destination, is_allowed)) {
    throw invalid_argument("\"", host.destination, "\" is not a host's name or address");
  }
}

/// Parses "a", "a:2", "2001:db8::1" or "[2001:db8::1]:2". Returns the destination, and the slots if
/// the word gives them.
std::pair<std::string, std::optional<Rank>> parse_host(std::string_view word) {
  Host host{.destination = std::string(word)};
  std::optional<Rank> slots;
  const std::size_t colon = word.rfind(':');
  const bool has_brackets = word.find('[') != std::string_view::npos;
  if (has_brackets ? colon == word.find(']') + 1 : std::ranges::count(word, ':') == 1) {
    host.destination = trimmed(word.substr(0, colon));
    slots = parse_slots(word.substr(colon + 1));
  }
  if (host.name().starts_with('[') && host.destination.ends_with(']')) {
    host.destination.pop_back();
    host.destination.erase(host.destination.find('['), 1);
  }
  check_name(host);
  return {host.destination, slots};
}

/// Parses Open MPI's "a slots=2 max_slots=4", or one entry of a host list.
Host parse_line(const std::string& line, Rank default_slots) {
  std::istringstream words(replaced(line, "=", " = "));
  std::string word;
  words >> word;
  auto [destination, slots] = parse_host(word);
  std::optional<Rank> max_slots;
  for (std::string equals, value; words >> word;) {
    const std::string key = replaced(lower_case(word), "-", "_");
    if ((key != "slots" && key != "max_slots") || !(words >> equals >> value) || equals != "=") {
      throw invalid_argument("after the host, expected slots=N or max_slots=N, not \"", word, "\"");
    }
    if (key == "slots" && slots) throw invalid_argument("the slots are given twice");
    (key == "slots" ? slots : max_slots) = parse_slots(value);
  }
  if (max_slots && slots > max_slots) throw invalid_argument("slots is more than max_slots");
  return {destination, slots.value_or(max_slots.value_or(default_slots))};
}

Hosts parse_lines(const std::string& text, std::string_view source, Rank default_slots) {
  Hosts hosts;
  std::istringstream lines(text);
  std::string line;
  for (int number = 1; std::getline(lines, line); ++number) {
    line = trimmed(line.substr(0, line.find('#')));
    try {
      if (!line.empty()) hosts.push_back(parse_line(line, default_slots));
    } catch (const Error& error) {
      throw error.about(concat(source, ", line ", number), "");
    }
  }
  return hosts;
}

/// Returns the name and addresses of the host's machine. The empty name stands for this machine.
std::set<std::string> aliases_of(const Host& host, const std::set<std::string>& own) {
  if (host.is_simulated()) return {host.destination};
  std::set<std::string> aliases{lower_case(host.name())};
  if (own.contains(*aliases.begin())) return {""};
  for (const net::Address& address : net::Endpoint{host.name()}.resolve()) {
    if (address.is_loopback() || own.contains(address.host())) return {""};
    aliases.insert(address.host());
  }
  return aliases;
}

}  // namespace

bool Host::is_simulated() const {
  constexpr std::string_view kNetwork = "127.0.0.";
  return destination.starts_with(kNetwork) &&
         parse_number<std::uint8_t>(destination.substr(kNetwork.size())) >= 2;
}

Hosts parse_host_list(std::string_view list) {
  Hosts hosts;
  for (const std::string& entry : split(list, ',')) {
    try {
      const auto [destination, slots] = parse_host(entry);
      hosts.push_back({destination, slots.value_or(1)});
    } catch (const Error& error) {
      throw error.about(concat("--hosts has \"", entry, "\""), "");
    }
  }
  if (hosts.empty()) throw invalid_argument("--hosts names no host");
  return hosts;
}

Hosts read_hostfile(const std::string& path) {
  Hosts hosts = parse_lines(read_text(path), path, 1);
  if (hosts.empty()) throw invalid_argument(path, " names no host");
  return hosts;
}

Hosts parse_discovered(const std::string& text, Rank slots) {
  Hosts hosts;
  std::map<std::string, std::size_t> index_of;
  for (const Host& host : parse_lines(text, "its output", slots)) {
    const auto [entry, is_new] = index_of.try_emplace(lower_case(host.name()), hosts.size());
    if (is_new) hosts.push_back(host);
    hosts[entry->second].slots = std::max(hosts[entry->second].slots, host.slots);
  }
  return hosts;
}

Hosts merge_aliases(const Hosts& listed) {
  std::set<std::string> own{"localhost", lower_case(net::host_name())};
  for (const net::Interface& interface : net::interfaces()) own.insert(interface.address.host());

  Hosts hosts;
  std::map<std::string, std::size_t> known;
  for (Host host : listed) {
    const std::set<std::string> aliases = aliases_of(host, own);
    const auto seen =
        std::ranges::find_if(aliases, [&](auto& each) { return known.contains(each); });
    const std::size_t index = seen == aliases.end() ? hosts.size() : known.at(*seen);
    for (const std::string& alias : aliases) known.emplace(alias, index);
    if (index < hosts.size()) {
      hosts[index].slots = std::min<Rank>(hosts[index].slots + host.slots, limits::kRanks);
      continue;
    }
    if (aliases.contains("")) host.destination = net::host_name();
    host.is_local = aliases.contains("") || host.is_simulated();
    hosts.push_back(std::move(host));
  }
  return hosts;
}

Hosts assign_slots(Hosts hosts, Rank ranks) {
  Rank left = ranks;
  for (Host& host : hosts) left -= host.slots = std::min(host.slots, left);
  if (left > 0) {
    throw invalid_argument("-np asks for ", ranks, " ranks, but the hosts have ", ranks - left,
                           ranks - left == 1 ? " slot" : " slots");
  }
  std::erase_if(hosts, [](const Host& host) { return host.slots == 0; });
  return hosts;
}

std::vector<std::string> host_of_each_rank(const Hosts& filled) {
  std::vector<std::string> names;
  for (const Host& host : filled) {
    names.insert(names.end(), static_cast<std::size_t>(host.slots), host.name());
  }
  return names;
}

}  // namespace roundel::launcher
