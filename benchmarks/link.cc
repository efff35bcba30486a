// Usage: link_benchmark ADDRESS:PORT BYTES... Two ranks exchange that many bytes in each direction
// over one bare TCP connection, which is the least that their allreduce must do. Rank 0 listens at
// the address, and prints the median seconds for each size.

#include <algorithm>
#include <cstdio>
#include <span>
#include <vector>

#include "base/environment.h"
#include "base/time.h"
#include "net/authentication.h"

namespace roundel::net {
namespace {

File connect(const Address& address, bool is_server) {
  EventLoop loop;
  Waiter waiter(loop, std::chrono::seconds(30));
  if (!is_server) {
    std::optional<Connection> connection = Connector(loop, {address}, {}).connect(waiter);
    if (!connection) throw Error(ErrorCode::peer, "rank 0 does not answer");
    connection->send_short("hello");
    return connection->take_socket();
  }
  Acceptor acceptor(loop, listen_at(address), {}, 1);
  std::vector<Acceptor::Client> clients;
  while (clients.empty() && waiter.wait()) clients = acceptor.accept();
  return clients.at(0).connection.take_socket();
}

std::size_t checked(std::optional<std::size_t> bytes) {
  if (!bytes) throw Error(ErrorCode::peer, "the other rank has hung up");
  return *bytes;
}

double time_exchange(const File& socket, std::span<const std::byte> out, std::span<std::byte> in) {
  const Clock::time_point start = Clock::now();
  File no_attachment;
  while (!out.empty() || !in.empty()) {
    if (!out.empty()) out = out.subspan(checked(send_some(socket.get(), out, {})));
    if (!in.empty()) in = in.subspan(checked(receive_some(socket.get(), in, no_attachment)));
  }
  return std::chrono::duration<double>(Clock::now() - start).count();
}

void measure(std::span<char*> arguments) {
  const bool is_server = Environment::current().text("ROUNDEL_RANK") == "0";
  const File socket = connect(Address::parse(arguments.front()), is_server);
  for (const char* argument : arguments.subspan(1)) {
    const std::vector<std::byte> out(std::stoul(argument), std::byte{1});
    std::vector<std::byte> in(out.size());
    std::vector<double> seconds(out.size() > (4U << 20U) ? 7 : 201);
    for (double& sample : seconds) sample = time_exchange(socket, out, in);
    std::ranges::sort(seconds);
    if (is_server) std::printf("%g\n", seconds[seconds.size() / 2]);
  }
}

}  // namespace
}  // namespace roundel::net

int main(int argc, char** argv) {
  if (argc < 3) return 2;
  roundel::net::measure(std::span(argv, static_cast<std::size_t>(argc)).subspan(1));
}
