add_library(roundel_engine STATIC
  access_tracker.cc checks.cc descriptor_pool.cc engine.cc engine_groups.cc engine_plans.cc
  executor.cc groups.cc handles.cc
  gradients/agreement.cc gradients/buckets.cc gradients/finite_check.cc gradients/guard.cc
  gradients/reducer.cc gradients/replica_check.cc gradients/schedule.cc
  init/job.cc init/mpi_start.cc init/transports.cc
  inspection/inspector.cc
  negotiation/negotiator.cc negotiation/voter.cc negotiation/wait_monitor.cc
  profiling/operation_log.cc profiling/recorder.cc profiling/report.cc profiling/timeline.cc
  store/protocol.cc store/server.cc store/store.cc store/table.cc)
target_link_libraries(roundel_engine PUBLIC roundel_controller roundel_net roundel_ops)
target_link_libraries(roundel_engine PRIVATE nlohmann_json::nlohmann_json sodium)
