add_library(roundel_ops STATIC
  collectives/adasum.cc collectives/allgather.cc collectives/allreduce.cc collectives/alltoall.cc
  collectives/context.cc collectives/execute.cc collectives/layout.cc collectives/messages.cc
  collectives/network_allgather.cc collectives/network_allreduce.cc
  collectives/network_reducescatter.cc collectives/on_host.cc collectives/reducer.cc
  collectives/reducescatter.cc collectives/rounds.cc collectives/schedule.cc collectives/vote.cc
  cuda/backend.cc cuda/collectives.cc cuda/communicator.cc cuda/communicators.cc cuda/gpu.cc
  cuda/handshake.cc cuda/host_fallback.cc cuda/launch_context.cc cuda/nccl_reduction.cc
  cuda/packer.cc cuda/plan_launcher.cc cuda/scan.cc cuda/watchdog.cc
  kernels/adasum.cc kernels/reduce.cc kernels/scan.cc kernels/vectors.cc
  transport/transport.cc
  transport/mpi/library.cc transport/mpi/link_monitor.cc transport/mpi/mpi_transport.cc
  transport/shm/segment.cc transport/shm/shm_transport.cc
  transport/tcp/stream.cc transport/tcp/tcp_transport.cc)
target_link_libraries(roundel_ops PUBLIC roundel_net roundel_process_sets)
target_link_libraries(roundel_ops PRIVATE hwy::hwy ${CMAKE_DL_LIBS})
# vectors.cc includes itself once for each instruction set, so it cannot join a unity build.
set_source_files_properties(kernels/vectors.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# Only some processors have a fused multiply-add, and it rounds differently: ranks would disagree.
target_compile_options(roundel_ops PRIVATE -ffp-contract=off)

set(plugins)
if(MPI_FOUND)
  list(APPEND plugins roundel_mpi)
  add_library(roundel_mpi MODULE transport/mpi/plugin.cc)
  # Not linked to Open MPI, which a manylinux wheel may not depend on. mpi/library.cc loads it.
  target_link_libraries(roundel_mpi PRIVATE roundel_base)
  target_include_directories(roundel_mpi SYSTEM PRIVATE ${MPI_CXX_INCLUDE_DIRS})
  target_compile_definitions(roundel_mpi PRIVATE ${MPI_CXX_COMPILE_DEFINITIONS})
endif()

if(TARGET nccl_headers)
  list(APPEND plugins roundel_nccl)
  roundel_kernel_image(cuda/kernel.cu image
                       DEPENDS ../base/gpu_progress.h cuda/device_log.h cuda/kernel.h cuda/pack_args.h)
  add_library(roundel_nccl MODULE cuda/plugin.cc ${image})
  target_compile_definitions(roundel_nccl PRIVATE ROUNDEL_KERNEL_IMAGE="${image}")
  set_source_files_properties(cuda/plugin.cc PROPERTIES OBJECT_DEPENDS ${image}
                              SKIP_UNITY_BUILD_INCLUSION ON)
  target_link_libraries(roundel_nccl PRIVATE roundel_base nccl_headers ${CMAKE_DL_LIBS})
endif()

foreach(plugin ${plugins})
  target_link_options(${plugin} PRIVATE
                      LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/plugins.map)
endforeach()
set(ROUNDEL_PLUGINS ${plugins} PARENT_SCOPE)
