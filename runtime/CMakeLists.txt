roundel_layer(roundel_engine
  SOURCES checks.cc descriptors.cc engine.cc executor.cc handles.cc job.cc mpi_start.cc
          negotiator.cc planes.cc vigil.cc vote_lane.cc
          insight/recorder.cc insight/tally.cc insight/timeline.cc
          store/protocol.cc store/store.cc store/table.cc
  USES roundel_controller roundel_net roundel_ops)
target_link_libraries(roundel_engine PRIVATE nlohmann_json::nlohmann_json)
