# The tests of CUDA tensors. CTest runs them on the mocks, and scripts/gpu on a GPU.

# One library serves as both libcuda and libnccl, from a folder that only these tests search.
set(mocks ${PROJECT_BINARY_DIR}/mocks)
add_library(mocks MODULE ops/cuda/mocks/cuda.cc ops/cuda/mocks/nccl.cc)
target_link_libraries(mocks PRIVATE Boost::headers nccl_headers Threads::Threads)
# The kernel reads memory of any type as vectors, which CUDA allows.
target_compile_options(mocks PRIVATE -fno-strict-aliasing)
set_target_properties(mocks PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${mocks}
                      OUTPUT_NAME cuda SUFFIX .so.1 CXX_VISIBILITY_PRESET default)
file(MAKE_DIRECTORY ${mocks})
file(CREATE_LINK libcuda.so.1 ${mocks}/libnccl.so.2 SYMBOLIC)

add_library(xla_on_mocks MODULE ops/cuda/xla_on_mocks.cc)
target_link_libraries(xla_on_mocks PRIVATE Boost::headers nccl_headers ${CMAKE_DL_LIBS})
set_target_properties(xla_on_mocks PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${mocks}
                      CXX_VISIBILITY_PRESET default)

find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 REQUIRED
             HINTS ${NCCL_INCLUDE_DIR}/../lib ${CUDAToolkit_LIBRARY_DIR})
target_sources(job_tests PRIVATE
  ops/cuda/fault_test.cc ops/cuda/gpu.cc ops/cuda/group_test.cc ops/cuda/kernel_test.cc
  ops/cuda/plan_test.cc ops/cuda/stream_test.cc)
target_link_libraries(job_tests PRIVATE Boost::headers nccl_headers ${CMAKE_DL_LIBS})
target_compile_definitions(job_tests PRIVATE NCCL_LIBRARY="${NCCL_LIBRARY}"
                           CUDA_DRIVER_STUB="$<TARGET_FILE:CUDA::cuda_driver>")
add_dependencies(job_tests mocks xla_on_mocks)

function(roundel_gpu_test name filter)
  add_test(NAME ${name} COMMAND roundelrun ${ARGN} $<TARGET_FILE:job_tests> --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "TEST_DEVICE=cuda;LD_LIBRARY_PATH=${mocks}")
endfunction()

set(all Collectives.*:Gradients.*:Groups.*:Guards.*:Plans.*:Gpu*)
if(ROUNDEL_SANITIZERS STREQUAL "thread")
  roundel_gpu_test(nccl.3 Gpu*:Gradients.*:Collectives.*Abort*:Collectives.*Sets*-GpuKernel.* -np 3)
  set_property(TEST nccl.3 APPEND PROPERTY ENVIRONMENT
               TSAN_OPTIONS=suppressions=${CMAKE_CURRENT_LIST_DIR}/tsan.supp:print_suppressions=1)
elseif(ROUNDEL_SANITIZERS)
  roundel_gpu_test(nccl.3 ${all} -np 3)
else()
  roundel_gpu_test(nccl.1 ${all} -np 1)
  roundel_gpu_test(nccl.2 ${all} -np 2)
  roundel_gpu_test(nccl.2+3 ${all} --gloo -np 5 -H 127.0.0.2:2,127.0.0.3:3)
  add_test(NAME nccl.symbols COMMAND job_tests --gtest_filter=RealLibraries.*)
endif()
