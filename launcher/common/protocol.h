#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "base/environment.h"
#include "base/time.h"
#include "base/wire.h"

// What the launcher and its agents, one on each host, say to each other. `fields` lists what goes
// on the wire.
namespace roundel::launcher {

/// An agent's first line, after whatever login scripts have printed. The version follows it.
inline constexpr std::string_view kGreeting = "\nroundel-agent ";

/// Workers are numbered as they start, so unless the job is elastic, this is the rank. It is what
/// the messages here mean by a rank.
using WorkerId = Rank;

/// Both ends send one when they have nothing else to say, since a cut link ends no stream.
struct Beat {};
inline constexpr Duration kBeatPeriod = std::chrono::milliseconds(500);

/// The first order. The agent checks that it could run the job, and answers `Ready`.
struct JobSpec {
  std::string token;
  /// What the names of the job's Unix sockets start with.
  std::string socket_prefix;
  std::string directory;
  std::vector<std::string> command;
  Environment::Values environment;
  bool may_use_mpi = false;
  bool is_elastic = false;
  /// For `roundel.run`; otherwise empty.
  std::string task;

  static auto fields(auto& self) {
    return std::tie(self.token, self.socket_prefix, self.directory, self.command, self.environment,
                    self.may_use_mpi, self.is_elastic, self.task);
  }
};

/// To the first host, which answers `Listening`.
struct Listen {
  bool on_loopback = false;
  static auto fields(auto& self) { return std::tie(self.on_loopback); }
};

/// To the other hosts, which try the first one's addresses and answer `Route`.
struct Probe {
  std::vector<std::string> addresses;
  static auto fields(auto& self) { return std::tie(self.addresses); }
};

/// Answered by `Started`.
struct Start {
  Rank first_rank = 0;
  /// What each of the host's ranks gets beside the brief's environment.
  std::vector<Environment::Values> ranks;
  bool use_mpi = false;
  /// Only for the first host, which runs it.
  std::vector<std::string> mpirun;
  /// The host's own addresses on the routes that work, to keep MPI to. Empty leaves it free.
  std::vector<std::string> route_addresses;

  static auto fields(auto& self) {
    return std::tie(self.first_rank, self.ranks, self.use_mpi, self.mpirun, self.route_addresses);
  }
};

/// mpirun wants its daemon started. The first host sends it, and the launcher passes it on.
struct Daemon {
  std::string host_name;
  std::string shell_command;
  static auto fields(auto& self) { return std::tie(self.host_name, self.shell_command); }
};

struct Signal {
  int number = 0;
  static auto fields(auto& self) { return std::tie(self.number); }
};

/// While on, output is left with the ranks, which slows them down.
struct Throttle {
  bool on = false;
  static auto fields(auto& self) { return std::tie(self.on); }
};

/// Kills one worker and its process group, or what is left of that.
struct Evict {
  WorkerId worker = 0;
  static auto fields(auto& self) { return std::tie(self.worker); }
};

/// To or from a worker of an elastic job. elastic/notes.h has what they say.
struct Note {
  WorkerId worker = 0;
  std::string text;
  static auto fields(auto& self) { return std::tie(self.worker, self.text); }
};

/// From the launcher. The end of the stream orders the agent to kill all that it has started.
using Order =
    std::variant<Beat, JobSpec, Listen, Probe, Start, Daemon, Signal, Throttle, Evict, Note>;

struct Ready {
  std::string host_name;
  std::string kernel;
  std::string network;
  int processors = 0;
  /// Open MPI's, or else why it cannot be used.
  std::string mpi_version;
  std::string mpi_obstacle;
  /// The addresses at the two ends of the agent's ssh connection, if it has one.
  std::string ssh_client;
  std::string ssh_server;
  /// In an elastic job, where the others can call whichever of its workers is rank 0.
  std::vector<std::string> rendezvous;
  /// In any other job, a port that is kept free for the store of torch.distributed.
  std::uint16_t store_port = 0;

  static auto fields(auto& self) {
    return std::tie(self.host_name, self.kernel, self.network, self.processors, self.mpi_version,
                    self.mpi_obstacle, self.ssh_client, self.ssh_server, self.rendezvous,
                    self.store_port);
  }
};

struct Listening {
  /// Where the agent answers probes.
  std::vector<std::string> addresses;
  /// Reserved for rank 0.
  std::uint16_t port = 0;
  static auto fields(auto& self) { return std::tie(self.addresses, self.port); }
};

/// The two ends of a connection to the first host.
struct Route {
  std::string from;
  std::string to;
  static auto fields(auto& self) { return std::tie(self.from, self.to); }
};

struct Started {};

enum class Stream : std::uint8_t { output, errors, result, last = result };

struct Output {
  Rank rank = 0;
  Stream stream{};
  std::string bytes;
  static auto fields(auto& self) { return std::tie(self.rank, self.stream, self.bytes); }
};

/// A rank has ended, stopped or continued.
struct Change {
  Rank rank = 0;
  int wait_status = 0;
  static auto fields(auto& self) { return std::tie(self.rank, self.wait_status); }
};

/// Nothing that a rank has started can write any more.
struct Silence {
  Rank rank = 0;
  static auto fields(auto& self) { return std::tie(self.rank); }
};

/// See `net::PeerFailure`.
struct Blame {
  Rank from = 0;
  Rank about = 0;
  std::string message;
  static auto fields(auto& self) { return std::tie(self.from, self.about, self.message); }
};

/// What mpirun or its daemon prints, and in `fate`, how it has failed.
struct MpiNews {
  std::string bytes;
  std::string fate;
  static auto fields(auto& self) { return std::tie(self.bytes, self.fate); }
};

/// The agent cannot go on, or has been lost. Nothing more comes from it.
struct Trouble {
  std::string message;
  static auto fields(auto& self) { return std::tie(self.message); }
};

/// From an agent.
using Event = std::variant<Beat, Ready, Listening, Route, Started, Daemon, Output, Change, Silence,
                           Blame, MpiNews, Note, Trouble>;

/// What a process of mpirun's hands to the agent, for the rank that takes its place.
struct Seat {
  Environment::Values environment;
  std::vector<int> processors;
  static auto fields(auto& self) { return std::tie(self.environment, self.processors); }
};

/// From the stand-ins that mpirun starts.
using Errand = std::variant<Seat, Daemon>;

template <typename Message>
std::string encode(const Message& message) {
  return std::string(as_text(wire::encode(message)));
}

template <typename Message>
Message decode(std::string_view text) {
  return wire::decode<Message>(bytes_of(text));
}

}  // namespace roundel::launcher
