// The C functions for programs that choose the rendezvous address themselves.

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <string>

#include "test/support/job.h"

namespace roundel {
namespace {

/// Calls `bind` or `connect` on a new socket with a loopback port, and returns errno or 0.
template <typename Call>
int errno_at_port(Call call, std::uint16_t port) {
  const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
  const int socket = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int result = call(socket, reinterpret_cast<const sockaddr*>(&address), sizeof(address));
  const int cause = result == 0 ? 0 : errno;
  ::close(socket);
  return cause;
}

TEST(Rendezvous, MachineIdNamesTheKernelAndTheNetworkNamespace) {
  std::string boot_id;
  ASSERT_TRUE(std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id);
  const char* id = nullptr;
  ASSERT_OK(roundel_machine_id(&id));
  EXPECT_THAT(id, testing::AllOf(testing::HasSubstr(boot_id), testing::HasSubstr("net:[")));
}

TEST(Rendezvous, ReservedPortStaysTakenAndRefusesConnections) {
  std::uint16_t first = 0;
  std::uint16_t second = 0;
  ASSERT_OK(roundel_reserve_port(&first));
  ASSERT_OK(roundel_reserve_port(&second));
  EXPECT_NE(first, second);
  EXPECT_EQ(errno_at_port(&::bind, first), EADDRINUSE);
  EXPECT_EQ(errno_at_port(&::connect, first), ECONNREFUSED);
}

TEST(Rendezvous, NullResultsAreRefused) {
  EXPECT_EQ(roundel_machine_id(nullptr), ROUNDEL_INVALID_ARGUMENT);
  EXPECT_EQ(roundel_reserve_port(nullptr), ROUNDEL_INVALID_ARGUMENT);
}

}  // namespace
}  // namespace roundel
