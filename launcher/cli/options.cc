#include "launcher/cli/options.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <climits>
#include <map>

#include "base/error.h"
#include "base/limits.h"
#include "launcher/cli/config_file.h"
#include "launcher/cli/text_file.h"

namespace roundel::launcher {
namespace {

constexpr const char* kDescription =
    R"(Starts the ranks of a Roundel job, on this host or over ssh on several:

  roundelrun -np 2 python train.py
  roundelrun -np 8 -H node1:4,node2:4 python train.py

It takes horovodrun's command lines. Every line of output is tagged with its rank. The first rank to
fail ends the job, unless it is elastic. The last line says why, and no process is left on any host.
)";

constexpr const char* kFooter =
    R"(The exit status is 0 if all ranks succeed, 1 if one fails, 2 for bad usage, 124 after --timeout, and
128 + N after signal N.

These options of horovodrun are accepted and have no effect:)";

constexpr const char* kElasticGroup = "Elastic jobs, which the first three of these make";
constexpr Duration kDefaultElasticTimeout = std::chrono::seconds(600);

/// What --check-build prints, in horovodrun's form.
std::string describe_build() {
  const std::string_view mpi = ROUNDEL_MPI_BUILT != 0 ? "    [X] MPI\n" : "    [ ] MPI\n";
  const std::string_view nccl = ROUNDEL_NCCL_BUILT != 0 ? "    [X] NCCL\n" : "    [ ] NCCL\n";
  return concat("Roundel v" ROUNDEL_VERSION ":\n\n",
                "Available Frameworks:\n    [X] TensorFlow\n    [X] PyTorch\n    [ ] MXNet\n",
                "    [X] JAX\n\n", "Available Controllers:\n", mpi, "    [X] Gloo\n\n",
                "Available Tensor Operations:\n", nccl, "    [ ] DDL\n    [ ] CCL\n", mpi,
                "    [X] Gloo\n\nGloo stands for Roundel's own transports: shared memory and TCP.");
}

/// CLI11 has no long flags with one dash. Throws for a flag of horovodrun that cannot be ignored.
std::string long_name(const std::string& flag) {
  if (flag == "--jsrun") throw invalid_argument(flag, ": Roundel does not support LSF");
  const std::map<std::string, std::string> long_names{
      {"-np", "--num-proc"},
      {"-cb", "--check-build"},
      {"-hostfile", "--hostfile"},
      {"-prefix-timestamp", "--prefix-output-with-timestamp"}};
  return long_names.contains(flag) ? long_names.at(flag) : flag;
}

/// Removes and returns the launcher's arguments. The command, which stays in `words`, starts at the
/// first word that is neither a flag nor its value. A value may start with a dash.
std::vector<std::string> take_own_arguments(const CLI::App& app, std::vector<std::string>& words) {
  std::vector<std::string> own;
  auto word = words.begin();
  while (word != words.end() && word->starts_with('-')) {
    const std::string given = *word++;
    if (given == "--") break;
    std::size_t end = std::min(given.find('='), given.size());
    std::string flag = long_name(given.substr(0, end));
    // As in -p2222.
    const bool has_attached_value = !flag.starts_with("--") && flag.size() > 2;
    if (has_attached_value) flag.resize(end = 2);
    const CLI::Option* const option = app.get_option_no_throw(flag);
    const bool takes_value = option != nullptr && option->get_items_expected_min() > 0;
    if (option == nullptr || (!takes_value && end < given.size())) {
      throw CLI::ValidationError(concat("unknown option ", given));
    }
    own.push_back(flag);
    if (!takes_value) continue;
    if (end == given.size() && word == words.end()) {
      throw CLI::ValidationError(given + " needs a value");
    }
    own.push_back(end == given.size() ? *word++ : given.substr(has_attached_value ? end : end + 1));
    if (option->get_items_expected_min() == 2 && word != words.end()) own.push_back(*word++);
  }
  words.erase(words.begin(), word);
  return own;
}

/// Splits at white space outside quotes, as a shell would, but expands nothing.
std::vector<std::string> split_words(std::string_view text) {
  std::vector<std::string> words;
  bool in_word = false;
  char quote = 0;
  for (const char letter : text) {
    const bool is_blank = quote == 0 && (letter == ' ' || letter == '\t' || letter == '\n');
    if (!is_blank && !in_word) words.emplace_back();
    in_word = !is_blank;
    if (letter == quote || (quote == 0 && (letter == '\'' || letter == '"'))) {
      quote = quote == 0 ? letter : '\0';
    } else if (in_word) {
      words.back() += letter;
    }
  }
  if (quote != 0) throw invalid_argument("a quote is not closed in the arguments ", text);
  return words;
}

/// Takes "NAME=VALUE", or "NAME" for its current value. Returns false if NAME is not set.
bool export_variable(const std::string& given, Options& options) {
  const std::string name = given.substr(0, given.find('='));
  const Environment environment = Environment::current();
  if (name.empty()) throw invalid_argument("-x ", given, " has no name");
  if (name == given && !environment.values().contains(name)) return false;
  options.variables[name] = name == given ? environment.text(name) : given.substr(name.size() + 1);
  return true;
}

/// Whether an MCA parameter chooses the ssh of mpirun, or its arguments.
bool is_ssh_parameter(std::string_view name) {
  return name.ends_with("_rsh_agent") || name == "plm_ssh_agent" || name == "plm_rsh_args" ||
         name == "plm_ssh_args";
}

class HelpFormatter : public CLI::Formatter {
  [[nodiscard]] std::string make_option_name(const CLI::Option* option,
                                             bool is_positional) const override {
    return replaced(replaced(Formatter::make_option_name(option, is_positional), "{false}", ""),
                    ",", ", ");
  }
};

class Parser : public CLI::App {
 public:
  Parser() : CLI::App(kDescription, "roundelrun") {
    formatter(std::make_shared<HelpFormatter>());
    get_formatter()->label("OPTIONS", "OPTIONS] -np N COMMAND [ARGUMENTS...");
    get_formatter()->column_width(40);
    option_defaults()->take_last();
    failure_message([](const CLI::App*, const CLI::Error& error) {
      return concat("roundelrun: ", error.what(),
                    "\nusage: roundelrun -np N [options] command...; see --help\n");
    });
    declare_general();
    declare_hosts();
    declare_elastic();
    declare_job();
    declare_network();
    declare_tunables();
  }

  Options read(std::vector<std::string> words) {
    std::vector<std::string> own = take_own_arguments(*this, words);
    std::ranges::reverse(own);
    parse(own);
    if (is_given("--inspect")) {
      if (!words.empty()) throw invalid_argument("--inspect takes no command");
      const Variable pid{"--inspect", text("--inspect")};
      return {.inspect = static_cast<int>(pid.integer(1, std::numeric_limits<int>::max()))};
    }
    const bool doctor = is_given("--doctor");
    if (!is_given("--num-proc") && !doctor) throw CLI::ValidationError("-np is required");
    for (const auto& [one, other] : {std::pair{"--hosts", "--hostfile"},
                                     {"--hosts", "--host-discovery-script"},
                                     {"--hostfile", "--host-discovery-script"},
                                     {"--doctor", "--host-discovery-script"},
                                     {"--doctor", "--dry-run"},
                                     {"--mpi", "--gloo"}}) {
      if (is_given(one) && is_given(other)) throw invalid_argument(one, " excludes ", other);
    }
    if (words.empty() && !is_given("--dry-run") && !doctor) {
      throw CLI::ValidationError("there is no command to run");
    }

    Options options{
        .command = std::move(words),
        .timeout = seconds("--timeout", std::nullopt),
        .grace_period = seconds("--grace-period", std::chrono::seconds(5)).value_or(Duration()),
        .output_folder = text("--output-filename"),
        .prefix_timestamp = is_given("--prefix-output-with-timestamp"),
        .task_folder = text("--task-folder"),
        .doctor = doctor,
        .doctor_flags = connection_flags(),
        .dry_run = is_given("--dry-run"),
        .verbose = is_given("--verbose")};
    read_hosts(options);
    read_tuning(options);
    read_network(options);
    read_mpirun_arguments(options);
    read_exports(options);
    return options;
  }

 private:
  CLI::Option* value(const char* flags, const char* placeholder, std::string_view help) {
    return add_option(flags)->description(std::string(help))->type_name(placeholder)->expected(1);
  }
  CLI::Option* toggle(const char* flags, const char* help) {
    return add_flag(flags)->description(help);
  }
  void section(const char* title) { option_defaults()->group(title); }

  [[nodiscard]] bool is_given(const std::string& flag) const { return count(flag) > 0; }
  [[nodiscard]] std::string text(const std::string& flag) const {
    return is_given(flag) ? get_option(flag)->results().back() : "";
  }
  [[nodiscard]] Variable variable(const std::string& flag) const { return {flag, text(flag)}; }
  [[nodiscard]] Timeout seconds(const std::string& flag, Timeout fallback) const {
    return is_given(flag) ? variable(flag).timeout() : fallback;
  }

  void declare_general() {
    set_version_flag("-v,--version", ROUNDEL_VERSION, "Print the version and exit");
    add_flag_callback(
        "--check-build", [] { throw CLI::CallForVersion(describe_build(), 0); },
        "Print what this installation can do and exit; -cb for short");
    value("--inspect", "PID", "Print what the ranks of that roundelrun are doing, and exit");
    toggle("--doctor", "Examine the hosts and the links between them, and run no command");
    toggle("--dry-run", "Print where each rank would run, and start nothing");
    toggle("--verbose", "Say what the launcher does, and which options have no effect");
    value("--config-file", "FILE", "horovodrun's YAML file. Flags win over it");
  }

  void declare_hosts() {
    section("Where to run");
    value("--num-proc", "N", "How many ranks to start; -np for short");
    value("-H,--hosts", "HOST:SLOTS,...", "Ranks fill these in order. The default is this host");
    value("--hostfile", "FILE", "Or from lines such as \"node1 slots=4\"");
    value("-p,--ssh-port", "PORT", "The port of the hosts' ssh servers");
    value("-i,--ssh-identity-file", "FILE", "The private key for ssh");
  }

  void declare_elastic() {
    section(kElasticGroup);
    value("--host-discovery-script", "COMMAND", "Runs each second, and prints HOST[:SLOTS] lines");
    value("--min-np,--min-num-proc", "N", "Train with as few workers as this (-np)");
    value("--respawn", "N", "Replace up to N lost workers, and keep all ranks as they are");
    value("--spares", "K", "With --respawn, keep K more workers started and ready (0)");
    value("--max-np,--max-num-proc", "N", "Take no more workers than this (all slots)");
    value("--slots-per-host,--slots", "N", "For a host that the script gives no number (1)");
    value("--elastic-timeout", "SECONDS", "How long to wait for enough workers (600)");
    value("--reset-limit", "N", "Fail rather than change the ranks more often than this");
    value("--blacklist-cooldown-range", "SECONDS", "Retry a failed host after MIN, doubling to MAX")
        ->expected(2);
  }

  void declare_job() {
    section("The job");
    value("-x", "NAME[=VALUE]", "Give the ranks this variable; may be repeated")->take_all();
    value("--timeout", "SECONDS", "End the job after this long");
    value("--start-timeout", "SECONDS", "How long to wait for hosts, and for ranks in init (30)");
    value("--grace-period", "SECONDS", "How long ranks have between a signal and SIGKILL (5)");
    value("--output-filename", "FOLDER", "Also write rank.N/stdout, rank.N/stderr, summary.json");
    toggle("--prefix-output-with-timestamp", "Begin every line with the time");
  }

  void declare_network() {
    section("Between hosts");
    toggle("--mpi", "Use Open MPI, the default if all hosts have it; on one host, for mpi4py");
    toggle("--gloo", "Use Roundel's own TCP transport");
    value("--network-interfaces,--network-interface", "NAME,...", "Use only these interfaces")
        ->take_all();
    value("--mpi-args", "WORDS", "More arguments for mpirun");
    value("--binding-args", "WORDS", "Its arguments for binding, in place of --bind-to none");
    toggle("--tcp", "Set NCCL_IB_DISABLE=1");
  }

  void declare_tunables() {
    std::string footer_text = concat(kFooter, "\n  --disable-cache");
    for (const Tunable& tunable : tunables()) {
      section(tunable.help.empty() ? "" : "Tuning");
      const std::string flags(tunable.flags);
      if (tunable.is_toggle()) {
        add_flag(flags)->description(std::string(tunable.help));
      } else {
        value(flags.c_str(), tunable.placeholder(), tunable.help);
      }
      const bool is_full =
          footer_text.size() - footer_text.rfind('\n') + tunable.flag().size() > 98;
      if (tunable.help.empty()) footer_text += concat(is_full ? "\n  " : " ", tunable.flag());
    }
    footer(footer_text);
    section("");
    toggle("--disable-cache", "");
    value("--task-folder", "FOLDER", "");
  }

  [[nodiscard]] std::vector<std::string> connection_flags() const {
    std::vector<std::string> words;
    for (const char* flag : {"--ssh-port", "--ssh-identity-file", "--config-file", "-x",
                             "--start-timeout", "--network-interfaces", "--mpi-args"}) {
      for (const std::string& given : get_option(flag)->results()) {
        words.insert(words.end(), {flag, given});
      }
    }
    for (const char* flag : {"--mpi", "--gloo"}) {
      if (is_given(flag)) words.emplace_back(flag);
    }
    return words;
  }

  /// Without a list, this host has `slots`.
  [[nodiscard]] Hosts listed_hosts(Rank slots) const {
    Hosts hosts{{.destination = "localhost", .slots = slots}};
    if (is_given("--hosts")) hosts = parse_host_list(text("--hosts"));
    if (is_given("--hostfile")) hosts = read_hostfile(text("--hostfile"));
    std::erase_if(hosts, [](const Host& host) { return host.slots == 0; });
    return merge_aliases(hosts);
  }

  void read_hosts(Options& options) const {
    if (!is_given("--num-proc")) {
      options.hosts = listed_hosts(1);
      if (options.hosts.empty()) throw invalid_argument("no host has a slot");
      return;
    }
    const auto ranks =
        static_cast<Rank>(Variable{"-np", text("--num-proc")}.integer(1, limits::kRanks));
    options.elastic = read_elastic(ranks, options.warnings);
    if (is_given("--host-discovery-script")) return;
    const Rank needed = options.elastic ? options.elastic->initial_slots : ranks;
    const Hosts hosts = listed_hosts(needed);
    const Rank spares = options.elastic && options.elastic->respawn ? needed - ranks : 0;
    if (spares > 0 && std::ssize(host_of_each_rank(hosts)) < needed) {
      throw invalid_argument("-np and --spares ask for ", needed, " workers, but the hosts have ",
                             host_of_each_rank(hosts).size(), " slots");
    }
    const Hosts filled = assign_slots(hosts, needed);
    options.hosts = options.elastic ? hosts : filled;
  }

  /// Returns nothing if the flags do not make the job elastic, and warns of those that then have no
  /// effect.
  std::optional<ElasticOptions> read_elastic(Rank ranks, std::vector<std::string>& warnings) const {
    const Variable script = variable("--host-discovery-script");
    const std::optional<RespawnOptions> respawn = read_respawn();
    if (!is_given(script.name) && !is_given("--min-np") && !respawn) {
      for (const CLI::Option* option : get_options()) {
        if (option->get_group() != kElasticGroup || option->count() == 0) continue;
        warnings.push_back(concat("--", option->get_lnames().front(),
                                  " has no effect without --min-np or --host-discovery-script"));
      }
      return std::nullopt;
    }
    if (is_given(script.name) && trimmed(script.value).empty()) {
      throw invalid_argument(script.name, " is empty");
    }

    const auto workers = [&](const std::string& flag, Rank fallback) {
      return is_given(flag) ? static_cast<Rank>(variable(flag).integer(1, limits::kRanks))
                            : fallback;
    };
    const auto timeout = is_given("--elastic-timeout")
                             ? variable("--elastic-timeout")
                             : Environment::current().setting("ELASTIC_TIMEOUT");
    const Rank min_workers = workers("--min-np", ranks);
    ElasticOptions elastic{.initial_slots = std::max(ranks, min_workers),
                           .min_workers = min_workers,
                           .max_workers = workers("--max-np", limits::kRanks),
                           .discovery_script = script.value,
                           .slots = workers("--slots-per-host", 1),
                           .timeout = timeout ? timeout->timeout() : kDefaultElasticTimeout,
                           .cooldown = read_cooldown()};
    if (respawn) {
      if (min_workers > ranks || workers("--max-np", ranks) != ranks) {
        throw invalid_argument("with --respawn, the job has at most the ", ranks, " ranks of -np, ",
                               "so --min-np cannot be more, and --max-np cannot differ");
      }
      elastic.respawn = respawn;
      elastic.max_workers = ranks;
      elastic.initial_slots += respawn->spares;
    } else if (elastic.max_workers < elastic.initial_slots) {
      throw invalid_argument("--max-np is ", elastic.max_workers, ", which is less than ",
                             min_workers > ranks ? "--min-np" : "-np");
    }
    if (is_given("--reset-limit")) {
      elastic.max_resets = static_cast<int>(variable("--reset-limit").integer(0, INT_MAX));
    }
    return elastic;
  }

  [[nodiscard]] std::optional<RespawnOptions> read_respawn() const {
    const auto count = [&](const std::string& flag, int max) {
      return is_given(flag) ? static_cast<int>(variable(flag).integer(0, max)) : 0;
    };
    if (is_given("--respawn")) {
      return RespawnOptions{count("--respawn", INT_MAX), count("--spares", limits::kRanks)};
    }
    if (is_given("--spares")) throw invalid_argument("--spares needs --respawn");
    return std::nullopt;
  }

  [[nodiscard]] std::optional<Cooldown> read_cooldown() const {
    const std::string flag = "--blacklist-cooldown-range";
    if (!is_given(flag)) return std::nullopt;
    const std::vector<std::string>& words = get_option(flag)->results();
    const Timeout shortest = timeout_from_seconds(Variable{flag, words.end()[-2]}.number());
    const Timeout longest = timeout_from_seconds(Variable{flag, words.back()}.number());
    if (!shortest || !longest || *shortest == Duration() || *shortest > *longest) {
      throw invalid_argument(flag, " takes two times in seconds, with 0 < MIN <= MAX");
    }
    return Cooldown{*shortest, *longest};
  }

  void read_tuning(Options& options) const {
    const Config config = is_given("--config-file") ? read_config(text("--config-file")) : Config();
    options.warnings.insert(options.warnings.end(), config.warnings.begin(), config.warnings.end());
    options.use_mpi = config.use_mpi;
    if (is_given("--mpi") || is_given("--gloo")) options.use_mpi = is_given("--mpi");

    const auto set = [&](const Tunable& tunable, const std::string& setting) {
      options.variables[concat("ROUNDEL_", tunable.variable)] = setting;
      options.variables[concat("HOROVOD_", tunable.variable)] = setting;
      // Warn even without --verbose if the user expects the flag to produce a file.
      if (tunable.help.empty() &&
          (options.verbose || tunable.flag().find("-file") != std::string::npos)) {
        options.warnings.push_back(concat(tunable.flag(), " has no effect in Roundel"));
      }
    };
    for (const auto& [tunable, setting] : config.tuning) set(*tunable, setting);
    for (const Tunable& tunable : tunables()) {
      const std::string flag(tunable.flag());
      if (!is_given(flag)) continue;
      try {
        const std::string_view state =
            tunable.is_toggle() && get_option(flag)->as<bool>() ? "1" : "0";
        set(tunable, tunable.is_toggle() ? std::string(state) : tunable.convert(text(flag)));
      } catch (const Error& error) {
        throw error.about(flag, "");
      }
    }
    if (options.verbose && is_given("--disable-cache")) {
      options.warnings.emplace_back("--disable-cache has no effect in Roundel");
    }
  }

  void read_network(Options& options) const {
    if (is_given("--start-timeout")) {
      options.variables["ROUNDEL_START_TIMEOUT"] = to_text(variable("--start-timeout").number());
    }
    if (is_given("--network-interfaces")) {
      const auto names = split(join(get_option("--network-interfaces")->results(), ","), ',');
      options.variables["ROUNDEL_NETWORK_INTERFACES"] = join(names, ",");
      options.variables["NCCL_SOCKET_IFNAME"] = join(names, ",");
    }
    if (is_given("--tcp")) options.variables["NCCL_IB_DISABLE"] = "1";

    std::vector<std::string>& ssh = options.ssh_arguments;
    if (is_given("-p")) {
      ssh = {"-p", to_text(variable("--ssh-port").integer(1, 65'535))};
    }
    if (is_given("-i")) {
      read_file(text("-i"), kMaxTextMebibytes);  // ssh would only warn, and go on without.
      ssh.insert(ssh.end(), {"-i", text("-i")});
    }
  }

  /// The launcher handles mpirun's -x itself, so that it works with or without MPI.
  void read_mpirun_arguments(Options& options) const {
    const auto words = split_words(concat(text("--binding-args"), " ", text("--mpi-args")));
    for (auto word = words.begin(); word != words.end(); ++word) {
      if (*word == "-wdir" || *word == "--wdir" || *word == "-wd") {
        throw invalid_argument("--mpi-args has ", *word, ", but ranks start in the current folder");
      }
      if (*word == "-x" && word + 1 != words.end()) {
        export_variable(*++word, options);
      } else if (word->ends_with("mca") && words.end() - word > 2 && is_ssh_parameter(word[1])) {
        options.warnings.push_back(concat(word[1],
                                          " in --mpi-args has no effect, because roundelrun runs "
                                          "ssh itself. Use -p, -i or ~/.ssh/config"));
        word += 2;
      } else {
        options.mpirun_arguments.push_back(*word);
      }
    }
  }

  void read_exports(Options& options) const {
    for (const std::string& given : get_option("-x")->results()) {
      if (!export_variable(given, options)) throw invalid_argument("-x ", given, " is not set");
    }
  }
};

}  // namespace

std::variant<Options, int> parse_options(std::vector<std::string> words) {
  Parser parser;
  try {
    return parser.read(std::move(words));
  } catch (const CLI::ParseError& error) {
    return parser.exit(error) == 0 ? 0 : kExitUsage;
  }
}

}  // namespace roundel::launcher
