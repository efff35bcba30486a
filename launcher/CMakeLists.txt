add_library(roundel_launcher STATIC
  agent/agent.cc agent/interfaces.cc agent/message_relay.cc agent/mpi_placeholders.cc
  agent/mpirun.cc agent/route_finder.cc agent/torch_backend.cc
  cli/config_file.cc cli/hosts.cc cli/options.cc cli/text_file.cc cli/tunables.cc
  common/channel.cc common/processes.cc
  elastic/discovery.cc elastic/driver.cc elastic/membership.cc elastic/worker_messages.cc
  job/agent_pool.cc job/doctor.cc job/inspection.cc job/job_files.cc job/output.cc
  job/placement.cc job/probe_hosts.cc job/supervisor.cc job/worker_group.cc
  membership_service.cc)
target_link_libraries(roundel_launcher PUBLIC roundel_net roundel_process_sets)
target_link_libraries(roundel_launcher PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json yaml-cpp)
target_compile_definitions(roundel_launcher PRIVATE
  ROUNDEL_MPI_BUILT=$<BOOL:${MPI_FOUND}> ROUNDEL_NCCL_BUILT=$<TARGET_EXISTS:roundel_nccl>)
# No launcher code is performance-critical, and CLI11 takes twice as long to compile above -O1.
target_compile_options(roundel_launcher PRIVATE $<$<CONFIG:Release>:-O1>)

add_executable(roundelrun main.cc)
target_link_libraries(roundelrun PRIVATE roundel_launcher)
