add_library(roundel_controller STATIC
  agreement.cc client.cc codec.cc coordinator.cc deadlock.cc error_messages.cc fusion.cc
  plan_monitor.cc request_table.cc state_cache.cc vote_terms.cc
  relay/group_codec.cc relay/groups.cc relay/relay.cc relay/router.cc relay/uplink.cc)
target_link_libraries(roundel_controller PUBLIC roundel_process_sets)
