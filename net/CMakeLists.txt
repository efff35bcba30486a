roundel_layer(roundel_net
  SOURCES address.cc admission.cc complaints.cc frames.cc handshake.cc invitation.cc line.cc
          machine.cc meeting.cc mesh.cc rendezvous.cc slurm.cc socket.cc switchboard.cc
  USES roundel_base)
target_link_libraries(roundel_net PRIVATE Boost::headers nlohmann_json::nlohmann_json sodium)
