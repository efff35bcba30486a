add_library(roundel_process_sets STATIC
  rank_state.cc registry.cc topology.cc)
target_link_libraries(roundel_process_sets PUBLIC roundel_base)
