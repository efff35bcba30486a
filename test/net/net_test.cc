#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <future>
#include <thread>

#include "net/authentication.h"
#include "net/bootstrap/mesh.h"
#include "net/bootstrap/slurm.h"
#include "net/control_loop.h"
#include "test/support/errors.h"

namespace roundel::net {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

/// For the connections that a test's main thread makes.
EventLoop& test_loop() {
  static EventLoop loop;
  return loop;
}

struct TestPipe {
  TestPipe() {
    std::array<int, 2> ends{};
    if (::pipe(ends.data()) != 0) throw errno_error("open a pipe");
    read_end = File(ends[0]);
    write_end = File(ends[1]);
  }

  File read_end;
  File write_end;
};

LaunchInfo new_job(Rank size) {
  return {.size = size, .address = "@roundel-test-" + random_token(), .token = random_token()};
}

/// Bootstraps one rank on a new thread, and then runs `body` there.
template <typename Body>
auto start_rank(LaunchInfo launch_info, Rank rank, Timeout timeout, Body body) {
  launch_info.rank = rank;
  launch_info.host = concat("host", rank);
  return std::async(std::launch::async, [=] {
    Bootstrap bootstrap({.launch_info = launch_info,
                         .own_info = {.host = launch_info.host},
                         .timeout = timeout,
                         .on_wait = [] {}});
    return body(bootstrap);
  });
}

auto start_rank(const LaunchInfo& launch_info, Rank rank, Timeout timeout = 60s) {
  return start_rank(launch_info, rank, timeout, std::mem_fn(&Bootstrap::finish));
}

/// Connects to rank 0 without authenticating.
Connection connect_raw(const LaunchInfo& job, std::span<const std::byte> header = {},
                       std::string_view text = "") {
  while (true) try {
      File socket = begin_connect(Address::parse(job.address));
      while (!is_connected(socket)) std::this_thread::yield();
      send_some(socket.get(), header, bytes_of(text));
      return {test_loop(), std::move(socket), 1000};
    } catch (const Error&) {
      std::this_thread::sleep_for(1ms);
    }
}

/// Connects with the token, and sends a message.
Connection connect_authenticated(const LaunchInfo& job, const std::string& message) {
  Connector connector(test_loop(), {Address::parse(job.address)}, {job.token, "rendezvous"});
  Waiter waiter(test_loop(), std::nullopt);
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): an exception fails the test.
  Connection connection = connector.connect(waiter).value();
  connection.send(message, waiter);
  return connection;
}

/// Returns everything that the peer sends before it closes the connection.
std::string read_until_closed(Connection connection) {
  std::string text;
  while (!connection.has_hung_up()) {
    test_loop().wait();
    text += connection.read().value_or("");
  }
  return text;
}

class Rendezvous : public testing::TestWithParam<const char*> {
 protected:
  Rendezvous() {
    if (GetParam() == nullptr) return;
    reservation_ = reserve(Address::parse(GetParam()));
    job.address = to_text(Address::of(reservation_));
  }

  LaunchInfo job = new_job(3);

 private:
  File reservation_;
};

INSTANTIATE_TEST_SUITE_P(UnixAndTcp, Rendezvous, testing::Values(nullptr, "127.0.0.1:0"));

TEST_P(Rendezvous, DropsUnauthenticatedClientsWithoutDisturbingTheJob) {
  auto rank0 = start_rank(job, 0);
  std::vector<Connection> silent;
  for (int i = 0; i < 100; ++i) silent.push_back(connect_raw(job));
  const Connection truncated = connect_raw(job, frame_header(Channel::rendezvous, 32), "short");
  EXPECT_EQ(read_until_closed(connect_raw(job, frame_header(Channel::rendezvous, 1U << 30U))), "");
  EXPECT_EQ(read_until_closed(connect_raw(job, {}, "GET / HTTP/1.1\r\n\r\n")), "");

  // A client that follows the protocol, but lacks the token.
  Waiter waiter(test_loop(), 60s);
  Connection wrong_token = connect_raw(job);
  const std::string hello = encode(Hello{ROUNDEL_VERSION, 1, 3});
  for (const auto& message : {random_token(), random_token(), hello}) {
    wrong_token.send(message, waiter);
  }
  EXPECT_THAT(read_until_closed(std::move(wrong_token)), testing::Not(HasSubstr(job.token)));

  EXPECT_EQ(read_until_closed(connect_authenticated(job, "[1, 2]")), "");
  EXPECT_EQ(read_until_closed(connect_authenticated(job, std::string(100'000, '['))), "");
  EXPECT_THAT(read_until_closed(connect_authenticated(job, encode(Hello{"99", 1, 3}))),
              HasSubstr("runs Roundel 99"));
  EXPECT_THAT(read_until_closed(connect_authenticated(job, encode(Hello{ROUNDEL_VERSION, 3, 3}))),
              HasSubstr("no place for rank 3"));

  auto first = start_rank(job, 1);
  auto second = start_rank(job, 2);
  EXPECT_EQ(rank0.get().size(), 2U);
  EXPECT_EQ(first.get().size() + second.get().size(), 2U);
  const auto connect = [&] {
    const File socket = begin_connect(Address::parse(job.address));
    while (!is_connected(socket)) std::this_thread::yield();
  };
  EXPECT_THAT(connect, fails_with("refused")) << "a running job must not listen";
}

TEST_P(Rendezvous, NamesTheMissingRanks) {
  EXPECT_THAT([&] { start_rank(job, 0, 50ms).get(); }, fails_with("ranks 1, 2 "));
  EXPECT_THAT([&] { start_rank(job, 1, 50ms).get(); },
              fails_with(") did not call init within 0.05 s"));
}

TEST_P(Rendezvous, NoticesARankThatDiesWhileItWaits) {
  auto rank0 = start_rank(job, 0);
  connect_authenticated(job, encode(Hello{ROUNDEL_VERSION, 2, 3, {.host = "gone"}}));
  EXPECT_THAT([&] { rank0.get(); }, fails_with("rank 2 (gone) died"));
}

TEST_P(Rendezvous, IsCancelledByTheLauncher) {
  const TestPipe cancel_fd;
  job.cancel_fd = cancel_fd.read_end.get();
  auto rank0 = start_rank(job, 0, std::nullopt);
  write_all(cancel_fd.write_end.get(), "recall");
  EXPECT_THAT([&] { rank0.get(); }, fails_with("the launcher has lost a rank"));
}

TEST_P(Rendezvous, TellsAllRanksWhyOneFailedDuringBootstrap) {
  const auto connect = [](Bootstrap& bootstrap) {
    try {
      bootstrap.broadcast(join(bootstrap.gather("address"), " "));
      bootstrap.finish();
    } catch (const Error& error) {
      bootstrap.fail(error);
      throw;
    }
  };
  std::array others{start_rank(job, 0, 60s, connect), start_rank(job, 1, 60s, connect)};
  start_rank(job, 2, 60s, [](Bootstrap& bootstrap) {
    bootstrap.fail({ErrorCode::system, "out of memory"});
  }).get();
  for (auto& other : others) {
    EXPECT_THAT([&] { other.get(); }, fails_with("rank 2 (host2) failed: out of memory"));
  }
}

TEST_P(Rendezvous, BroadcastsDownATreeSoThatNoRankSendsToAll) {
  job.size = 3 * Bootstrap::kFanOut + 5;
  const std::string text(10'000, 'x');
  const auto exchange = [&](Bootstrap& bootstrap) {
    const Rank rank = bootstrap.launch_info().rank;
    EXPECT_EQ(bootstrap.hosts().back(), concat("host", job.size - 1));
    EXPECT_EQ(bootstrap.fetch(job.size - 1 - rank, to_text(rank)), to_text(job.size - 1 - rank));
    EXPECT_EQ(bootstrap.broadcast(rank == 0 ? text : ""), text);
    bootstrap.finish();
    return bootstrap.bytes_sent();
  };
  std::vector<std::future<std::size_t>> ranks;
  for (const Rank rank : ranks_below(job.size))
    ranks.push_back(start_rank(job, rank, 60s, exchange));
  for (auto& rank : ranks) EXPECT_LT(rank.get(), (Bootstrap::kFanOut + 4) * text.size());
}

TEST(Connector, SkipsClosedPortsAndOtherJobsOrServices) {
  const Address loopback = Address::parse("127.0.0.1:0");
  const File not_listening = reserve(loopback);
  Acceptor other_job(test_loop(), listen_at(loopback), {"another token", "service"}, 1);
  Acceptor other_service(test_loop(), listen_at(loopback), {"token", "another service"}, 1);
  Acceptor right(test_loop(), listen_at(loopback), {"token", "service"}, 1);
  Connector connector(test_loop(),
                      {Address::of(not_listening), Address::of(other_job.listener()),
                       Address::of(other_service.listener()), Address::of(right.listener())},
                      {"token", "service"});
  std::optional<Connection> connection;
  while (!(connection = connector.advance())) {
    for (Acceptor* acceptor : {&other_job, &other_service, &right}) acceptor->accept();
  }
  EXPECT_EQ(to_text(connection.value().peer_address()), to_text(Address::of(right.listener())));
  EXPECT_THAT(connector.describe_attempts(), HasSubstr("Connection refused"));
}

/// Counts the callbacks of one watch for reading, over a few short waits.
int count_wakeups(EventLoop& loop, const WatchedFile& file) {
  const auto count = std::make_shared<int>(0);
  file.watch_readable([count] { ++*count; });
  for (int i = 0; i < 3; ++i) loop.wait(5ms);
  return *count;
}

TEST(EventLoop, EachWatchFiresOnceWhileDataIsUnread) {
  EventLoop loop;
  TestPipe pipe;
  const WatchedFile file(loop, std::move(pipe.read_end));
  EXPECT_EQ(count_wakeups(loop, file), 0);
  write_all(pipe.write_end.get(), "x");
  EXPECT_EQ(count_wakeups(loop, file), 1);
  EXPECT_EQ(count_wakeups(loop, file), 1) << "no new data has arrived, but the old is still there";
}

TEST(EventLoop, AFileThatEpollRefusesIsAlwaysReady) {
  EventLoop loop;
  EXPECT_EQ(count_wakeups(loop, {loop, File(::open("/dev/null", O_RDONLY))}), 1);
}

TEST(EventLoop, AReleasedDescriptorMovesToAnotherLoop) {
  EventLoop first;
  EventLoop second;
  TestPipe pipe;
  WatchedFile file(first, std::move(pipe.read_end));
  write_all(pipe.write_end.get(), "x");
  file.watch_readable([] { ADD_FAILURE() << "the watch outlived its release"; });
  const WatchedFile moved(second, file.release());
  first.wait(5ms);
  EXPECT_EQ(count_wakeups(second, moved), 1);
}

TEST(EventLoop, WatchesASharedStreamWithoutMakingItNonblocking) {
  EventLoop loop;
  const TestPipe pipe;
  const int stream = pipe.write_end.get();
  std::string contents(static_cast<std::size_t>(::fcntl(stream, F_GETPIPE_SZ)), 'x');
  write_all(stream, contents);
  const WatchedFile writability(loop, writability_of(stream));
  EXPECT_EQ(count_wakeups(loop, writability), 0);
  ASSERT_GT(::read(pipe.read_end.get(), contents.data(), contents.size()), 0);
  EXPECT_EQ(count_wakeups(loop, writability), 1);
  EXPECT_EQ(::fcntl(stream, F_GETFL) & O_NONBLOCK, 0);
}

TEST(Address, ReadsWhatItWrites) {
  for (const char* text : {"@name", "192.0.2.1:80", "[2001:db8::1]:65535"}) {
    EXPECT_EQ(to_text(Address::parse(text)), text);
  }
  EXPECT_EQ(to_text(Address::parse("[::ffff:192.0.2.1]:80")), "192.0.2.1:80");
  for (const char* text : {"node1", "node1:", ":80", "node1:65536"}) {
    EXPECT_THAT([&] { Endpoint::parse(text); }, fails_with("is not HOST:PORT"));
  }
}

/// The hosts at which the ranks of a step look for rank 0, in order.
std::vector<std::string> slurm_hosts(const std::string& nodes, Environment::Values values = {}) {
  values.insert({{"SLURM_STEP_NODELIST", nodes}, {"SLURM_DISTRIBUTION", "arbitrary"}});
  std::vector<std::string> hosts;
  for (const std::string& endpoint : split(slurm_address(Environment(values), "7.0"), ',')) {
    const std::string host = Endpoint::parse(endpoint).host;
    if (std::ranges::count(hosts, host) == 0) hosts.push_back(host);
  }
  return hosts;
}

TEST(Slurm, RankZeroIsOnTheFirstHostUnlessTheDistributionIsArbitrary) {
  using testing::ElementsAre;
  EXPECT_THAT(slurm_hosts("n[08-10,12],gpu1", {{"SLURM_DISTRIBUTION", ""}}), ElementsAre("n08"));
  EXPECT_THAT(slurm_hosts("n[08-10,12],gpu1"), ElementsAre("n08", "n09", "n10", "n12", "gpu1"));
  EXPECT_THAT(slurm_hosts("r[2,4]-n[9-10].lan"),
              ElementsAre("r2-n9.lan", "r2-n10.lan", "r4-n9.lan", "r4-n10.lan"));
  EXPECT_THAT([] { slurm_hosts("n[1-"); }, fails_with("is not a list of Slurm's nodes"));
  const Environment environment(Environment::Values{{"SLURM_STEP_NODELIST", "a"}});
  EXPECT_NE(slurm_address(environment, "7.0"), slurm_address(environment, "7.1"));
}

TEST(Slurm, RankZeroFarDownALongListIsFoundOrRefused) {
  Environment::Values values{{"SLURM_PROCID", "0"}, {"SLURMD_NODENAME", "n500"}};
  EXPECT_THAT([&] { slurm_hosts("n[1-999]", values); }, fails_with("has put rank 0 on n500"));

  const TestPipe hostfile;
  write_all(hostfile.write_end.get(), "# The order of the tasks\nn500*2\nn1\n");
  values["SLURM_HOSTFILE"] = concat("/proc/self/fd/", hostfile.read_end.get());
  EXPECT_EQ(slurm_hosts("n[1-999]", values).front(), "n500");
  values = {{"SLURM_DISTRIBUTION", "block"}, {"SLURM_JOB_NODELIST_HET_GROUP_0", "n[70-80]"}};
  EXPECT_THAT(slurm_hosts("n[1-999]", values), testing::ElementsAre("n70", "n1"));
}

LaunchInfo from(const Environment::Values& values) {
  return LaunchInfo::from(Environment(values));
}

TEST(LaunchInfo, ComesFromTheInnermostLauncher) {
  Environment::Values values{{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "9"}};
  EXPECT_EQ(from(values).size, 1) << "a batch script is one process";
  values.merge(Environment::Values{{"SLURM_STEP_NUM_TASKS", "2"},
                                   {"SLURM_STEP_NUM_NODES", "1"},
                                   {"SLURM_JOB_ID", "7"},
                                   {"SLURM_STEP_ID", "0"}});
  EXPECT_EQ(from(values).size, 2);
  values.merge(Environment::Values{{"OMPI_COMM_WORLD_RANK", "1"},
                                   {"OMPI_COMM_WORLD_SIZE", "3"},
                                   {"PMIX_RANK", "1"},
                                   {"PMIX_NAMESPACE", "job"}});
  EXPECT_EQ(from(values).size, 3);
  EXPECT_EQ(from(values).mpi, MpiLauncher::open_mpi);
  values.merge(Environment::Values{{"RANK", "1"},
                                   {"WORLD_SIZE", "4"},
                                   {"LOCAL_WORLD_SIZE", "4"},
                                   {"TORCHELASTIC_RUN_ID", "none"}});
  EXPECT_EQ(from(values).size, 4);
  EXPECT_EQ(from(values).mpi, MpiLauncher::none);
  values.merge(Environment::Values{{"ROUNDEL_RANK", "0"},
                                   {"ROUNDEL_SIZE", "1"},
                                   {"ROUNDEL_RENDEZVOUS", "@job"},
                                   {"ROUNDEL_JOB_TOKEN", "token"}});
  EXPECT_EQ(from(values).size, 4) << "a single rank that is torchrun";
  std::erase_if(values, [](auto& entry) { return entry.first.ends_with("WORLD_SIZE"); });
  EXPECT_EQ(from(values).size, 1) << "a task of srun that is roundelrun";
}

TEST(LaunchInfo, RefusesAMultiRankLaunchWithoutARendezvous) {
  for (const Environment::Values& values : std::vector<Environment::Values>{
           {{"RANK", "1"}, {"WORLD_SIZE", "2"}},
           {{"PMI_RANK", "0"}, {"PMI_SIZE", "2"}},
           {{"HOROVOD_RANK", "0"}, {"HOROVOD_SIZE", "2"}},
           {{"OMPI_COMM_WORLD_RANK", "0"}, {"OMPI_COMM_WORLD_SIZE", "2"}}}) {
    EXPECT_THAT([&] { from(values); }, fails_with("does not say where the ranks can meet"));
  }
  EXPECT_THAT([] { from({{"WORLD_SIZE", "2"}}); }, fails_with("RANK is not set"));
}

TEST(LaunchInfo, RefusesARankWithoutASize) {
  for (const char* name : {"PMIX_RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK", "ROUNDEL_RANK"}) {
    EXPECT_THAT([&] { from({{name, "0"}}); }, fails_with(concat(name, " is 0, but no variable")));
    EXPECT_EQ(from({{name, "0"}, {"ROUNDEL_SIZE", "1"}}).size, 1);
  }
  Environment::Values step{
      {"SLURM_PROCID", "0"}, {"SLURM_STEP_NUM_TASKS", "1"}, {"PMIX_RANK", "0"}};
  EXPECT_EQ(from(step).size, 1);
  step["PMIX_RANK"] = "2";
  EXPECT_THAT([&] { from(step); }, fails_with("PMIX_RANK is 2"));
  EXPECT_EQ(from({{"PMIX_RANK", "0"}, {"OMPI_MCA_ess", "singleton"}}).size, 1);
}

class Recorder final : public ControlLoop::Listener {
 public:
  void on_message(Rank /*from*/, std::span<const std::byte> message) override {
    if (message.empty()) throw invalid_argument("that is all");
    messages.emplace_back(message.begin(), message.end());
  }
  void on_closed(Rank /*peer*/, std::string_view reason) override {
    closed.set_value(std::string(reason));
  }

  std::vector<wire::Bytes> messages;
  std::promise<std::string> closed;
};

TEST(ControlLoop, KeepsTheOrderOfMessagesThatDoNotFitTheSocket) {
  const LaunchInfo job = new_job(2);
  auto rank0 = start_rank(job, 0);
  Recorder recorder;
  ControlLoop receiver(start_rank(job, 1).get());
  ControlLoop sender(rank0.get());
  receiver.listen(Channel::store, recorder);
  sender.start();

  std::vector<wire::Bytes> messages;
  for (const std::size_t size : {1U, 9'000'000U, 2U, 16'379U, 300'000U, 3U}) {
    messages.emplace_back(size, static_cast<std::byte>(size));
    sender.send(1, Channel::store, messages.back());
  }
  sender.send(1, Channel::store, {});
  receiver.start();
  EXPECT_THAT(recorder.closed.get_future().get(), testing::HasSubstr("that is all"));
  EXPECT_TRUE(recorder.messages == messages);
}

TEST(ControlLoop, LetsOtherMessagesOvertakeBulkOnes) {
  const LaunchInfo job = new_job(2);
  auto rank0 = start_rank(job, 0);
  Recorder recorder;
  ControlLoop receiver(start_rank(job, 1).get());
  ControlLoop sender(rank0.get());
  receiver.listen(Channel::store, recorder);
  sender.start();

  wire::Bytes body(9'000'000);
  for (std::size_t index = 0; index < body.size(); index += 999) body[index] = std::byte{1};
  const BulkMessage large{.head = {std::byte{2}}, .body = std::make_shared<wire::Bytes>(body)};
  const wire::Bytes small{std::byte{3}};
  const wire::Bytes heartbeat{std::byte{4}};
  for (const BulkMessage& message : {large, {.head = small}, {.head = body}, {}}) {
    sender.send_bulk(1, Channel::store, message);
  }
  sender.send(1, Channel::store, heartbeat);
  receiver.start();
  EXPECT_THAT(recorder.closed.get_future().get(), testing::HasSubstr("that is all"));
  EXPECT_TRUE(recorder.messages == (std::vector{heartbeat, large.joined(), small, body}));
}

}  // namespace
}  // namespace roundel::net
