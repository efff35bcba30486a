roundel_layer(roundel_ops
  SOURCES execute.cc
          collectives/adasum.cc collectives/allreduce.cc collectives/hierarchy.cc
          collectives/hops.cc collectives/layout.cc collectives/league.cc collectives/reducer.cc
          collectives/reducescatter.cc collectives/rounds.cc collectives/transfers.cc
          kernels/adasum.cc kernels/reduce.cc kernels/scalars.cc kernels/vectors.cc
          mpi/library.cc mpi/mpi_plane.cc
          nccl/collectives.cc nccl/communicators.cc nccl/detour.cc nccl/gpu.cc
          nccl/introductions.cc nccl/mission.cc nccl/nccl_plane.cc nccl/packer.cc nccl/recipe.cc
          nccl/watcher.cc
          shm/segment.cc shm/shm_plane.cc
          tcp/stream.cc tcp/tcp_plane.cc
  USES roundel_net roundel_process_sets Boost::headers)
target_link_libraries(roundel_ops PRIVATE hwy::hwy ${CMAKE_DL_LIBS})
# It includes itself once for each instruction set.
set_source_files_properties(kernels/vectors.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# A fused multiply-add rounds differently, and only some processors have one.
target_compile_options(roundel_ops PRIVATE -ffp-contract=off)

set(plugins)
if(MPI_FOUND)
  list(APPEND plugins roundel_mpi)
  add_library(roundel_mpi MODULE mpi/plugin.cc)
  roundel_own_headers(roundel_mpi PRIVATE)
  target_link_libraries(roundel_mpi PRIVATE roundel_base MPI::MPI_CXX)
  target_link_options(roundel_mpi PRIVATE LINKER:--exclude-libs,ALL)
endif()

if(TARGET nccl_headers)
  list(APPEND plugins roundel_nccl)
  roundel_kernel_image(nccl/kernel.cu image DEPENDS nccl/kernel.h nccl/moves.h)
  add_library(roundel_nccl MODULE nccl/plugin.cc ${image})
  roundel_own_headers(roundel_nccl PRIVATE)
  target_compile_definitions(roundel_nccl PRIVATE ROUNDEL_KERNEL_IMAGE="${image}")
  set_source_files_properties(nccl/plugin.cc PROPERTIES OBJECT_DEPENDS ${image}
                              SKIP_UNITY_BUILD_INCLUSION ON)
  target_link_libraries(roundel_nccl PRIVATE roundel_base nccl_headers ${CMAKE_DL_LIBS})
  target_link_options(roundel_nccl PRIVATE LINKER:--exclude-libs,ALL)
endif()
set(ROUNDEL_PLUGINS ${plugins} PARENT_SCOPE)
