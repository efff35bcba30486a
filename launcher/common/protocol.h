#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "base/environment.h"
#include "base/time.h"
#include "base/wire.h"
#include "net/bootstrap/peer_failures.h"
#include "net/machine.h"

// The messages between the launcher and its agents, one on each host.
namespace roundel::launcher {

/// An agent's first line, which ends with its version. Output of login scripts may precede it.
inline constexpr std::string_view kGreeting = "\nroundel-agent ";

/// Workers are numbered as they start, so the id is the rank unless the job is elastic. Every rank
/// in these messages is a worker id.
using WorkerId = Rank;

/// Both ends of a remote connection send these, because a cut link does not close the stream.
struct Heartbeat {};
inline constexpr Duration kHeartbeatPeriod = std::chrono::milliseconds(500);

/// The first request. The agent checks that it can run the job, and answers with `HostInfo`.
struct JobSpec {
  std::string token;
  /// The prefix of the names of the job's Unix sockets.
  std::string socket_prefix;
  std::string directory;
  std::vector<std::string> command;
  Environment::Values environment;
  bool may_use_mpi = false;
  bool is_elastic = false;
  /// The pickled function of `roundel.run`, or else empty.
  std::string task;

  static auto fields(auto& self) {
    return std::tie(self.token, self.socket_prefix, self.directory, self.command, self.environment,
                    self.may_use_mpi, self.is_elastic, self.task);
  }
};

/// Asks the first host to listen for probes. It answers with `Listening`.
struct Listen {
  bool on_loopback = false;
  static auto fields(auto& self) { return std::tie(self.on_loopback); }
};

/// Asks another host to try the first host's addresses. It answers with `Route`.
struct Probe {
  std::vector<std::string> addresses;
  static auto fields(auto& self) { return std::tie(self.addresses); }
};

/// Asks an agent to start its ranks. It answers with `Started`.
struct Start {
  Rank first_rank = 0;
  /// Each rank's variables, which override `JobSpec::environment`.
  std::vector<Environment::Values> ranks;
  bool use_mpi = false;
  /// mpirun's command line. Empty except on the first host, which runs it.
  std::vector<std::string> mpirun;
  /// The user's part of that command line, on every host.
  std::vector<std::string> mpirun_arguments;
  /// The host's addresses on the working routes. Empty if the job is on one machine.
  std::vector<std::string> route_addresses;

  static auto fields(auto& self) {
    return std::tie(self.first_rank, self.ranks, self.use_mpi, self.mpirun, self.mpirun_arguments,
                    self.route_addresses);
  }
};

/// mpirun's request to start its daemon on a host. The launcher forwards it from the first host.
struct StartDaemon {
  std::string host_name;
  std::string shell_command;
  static auto fields(auto& self) { return std::tie(self.host_name, self.shell_command); }
};

struct Signal {
  int number = 0;
  static auto fields(auto& self) { return std::tie(self.number); }
};

/// While on, the agent does not read the ranks' output, so their writes eventually block.
struct Throttle {
  bool on = false;
  static auto fields(auto& self) { return std::tie(self.on); }
};

/// Kills one worker and any remaining members of its process group.
struct KillWorker {
  WorkerId worker = 0;
  static auto fields(auto& self) { return std::tie(self.worker); }
};

/// To or from a worker of an elastic job. elastic/worker_messages.h defines the text.
struct WorkerMessage {
  WorkerId worker = 0;
  std::string text;
  static auto fields(auto& self) { return std::tie(self.worker, self.text); }
};

/// Asks for the state of each worker, which answers with `InspectionAnswer` if it can.
struct Inspect {};

/// From the launcher to an agent. At the end of the stream, the agent kills all its processes.
using Request = std::variant<Heartbeat, JobSpec, Listen, Probe, Start, StartDaemon, Signal,
                             Throttle, KillWorker, WorkerMessage, Inspect>;

struct HostInfo {
  std::string host_name;
  net::Machine machine;
  int processors = 0;
  /// Open MPI's version, or else why MPI cannot be used.
  std::string mpi_version;
  std::string mpi_error;
  /// The addresses at the two ends of the agent's ssh connection, if it has one.
  std::string ssh_client;
  std::string ssh_server;
  /// In an elastic job, the addresses at which rank 0 listens whenever it is on this host.
  std::vector<std::string> rendezvous;
  /// In any other job, a port reserved for the store of torch.distributed.
  std::uint16_t store_port = 0;

  static auto fields(auto& self) {
    return std::tie(self.host_name, self.machine, self.processors, self.mpi_version, self.mpi_error,
                    self.ssh_client, self.ssh_server, self.rendezvous, self.store_port);
  }
};

struct Listening {
  /// Where the agent answers probes.
  std::vector<std::string> addresses;
  /// The port reserved for rank 0's rendezvous.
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

/// A rank has exited, stopped or continued.
struct StatusChange {
  Rank rank = 0;
  int wait_status = 0;
  static auto fields(auto& self) { return std::tie(self.rank, self.wait_status); }
};

/// The rank and all its descendants have closed their output pipes.
struct OutputClosed {
  Rank rank = 0;
  static auto fields(auto& self) { return std::tie(self.rank); }
};

/// The output of mpirun or its daemon, and how that process ended, once it has.
struct MpiOutput {
  std::string bytes;
  std::string exit_description;
  static auto fields(auto& self) { return std::tie(self.bytes, self.exit_description); }
};

struct InspectionAnswer {
  WorkerId worker = 0;
  /// An encoded `Inspection`.
  std::string bytes;
  static auto fields(auto& self) { return std::tie(self.worker, self.bytes); }
};

/// The agent has failed or been lost. This is its last event.
struct AgentError {
  std::string message;
  static auto fields(auto& self) { return std::tie(self.message); }
};

/// From an agent to the launcher.
using Event = std::variant<Heartbeat, HostInfo, Listening, Route, Started, StartDaemon, Output,
                           StatusChange, OutputClosed, net::PeerFailure, MpiOutput, WorkerMessage,
                           InspectionAnswer, AgentError>;

/// What mpirun gave to a rank's placeholder. The real rank starts with it; see `Mpirun`.
struct MpiSlot {
  Environment::Values environment;
  std::vector<int> processors;
  static auto fields(auto& self) { return std::tie(self.environment, self.processors); }
};

/// From a placeholder process to its host's agent.
using PlaceholderMessage = std::variant<MpiSlot, StartDaemon>;

template <typename Message>
std::string encode(const Message& message) {
  return std::string(as_text(wire::encode(message)));
}

template <typename Message>
Message decode(std::string_view text) {
  return wire::decode<Message>(bytes_of(text));
}

}  // namespace roundel::launcher
