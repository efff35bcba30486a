add_library(roundel_net STATIC
  address.cc authentication.cc connection.cc control_loop.cc event_loop.cc fragments.cc frames.cc
  machine.cc peer_listener.cc socket.cc
  bootstrap/bootstrap.cc bootstrap/handshake.cc bootstrap/launch_info.cc bootstrap/mesh.cc
  bootstrap/peer_failures.cc bootstrap/rendezvous.cc bootstrap/slurm.cc)
target_link_libraries(roundel_net PUBLIC roundel_base)
target_link_libraries(roundel_net PRIVATE nlohmann_json::nlohmann_json sodium)
