// The C functions for programs that choose the rendezvous address themselves.

#include <roundel.h>

#include <string>
#include <tuple>

#include "bindings/c/status.h"
#include "net/machine.h"
#include "net/socket.h"

using namespace roundel;

roundel_status roundel_machine_id(const char** id) {
  thread_local std::string text;
  return guarded([&] {
    const char*& result = required(id, "id");
    const net::Machine machine = net::Machine::current();
    text = concat(machine.kernel, "/", machine.network);
    result = text.c_str();
  });
}

roundel_status roundel_reserve_port(uint16_t* port) {
  return guarded([&] {
    uint16_t& result = required(port, "port");
    File reservation = net::reserve(net::any_address(0));
    result = net::Address::of(reservation).port();
    std::ignore = reservation.release();  // Closing the socket would end the reservation.
  });
}
