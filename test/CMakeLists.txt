if(ROUNDEL_SANITIZERS MATCHES "fuzzer")
  add_executable(wire_fuzzer base/wire_fuzzer.cc ../runtime/store/protocol.cc)
  target_link_libraries(wire_fuzzer PRIVATE roundel_controller roundel_net -fsanitize=fuzzer)
  add_test(NAME fuzz COMMAND wire_fuzzer -seed=1 -runs=150000 -max_len=256 -verbosity=0
                             -dict=${CMAKE_CURRENT_SOURCE_DIR}/base/wire_fuzzer.dict)
  return()
endif()

# Only libFuzzer can link it. This target exists so that clang-tidy checks it.
add_library(wire_fuzzer OBJECT EXCLUDE_FROM_ALL base/wire_fuzzer.cc)
target_link_libraries(wire_fuzzer PRIVATE roundel_engine)

# The tests spend more time compiling than running.
add_compile_options($<$<CONFIG:Release>:-O0>)

function(roundel_test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;USES")
  add_executable(${name} ${test_SOURCES})
  target_link_libraries(${name} PRIVATE ${test_USES} GTest::gmock)
endfunction()

roundel_test_program(unit_tests
  SOURCES base/base_test.cc base/process_limits_test.cc
          net/net_test.cc
          process_sets/process_sets_test.cc
          controller/network.cc controller/scenario_test.cc controller/schedule.cc
          controller/simulator.cc controller/simulator_test.cc controller/steady_job.cc
          ops/collectives/schedule_test.cc ops/kernels/kernels_test.cc ops/kernels/scan_test.cc
          runtime/negotiation/burst_test.cc runtime/store/store_test.cc
          bindings/c/versioned_test.cc
  USES roundel_engine hwy::hwy GTest::gtest_main)
target_include_directories(unit_tests PRIVATE ../bindings/c/include)
add_test(NAME unit COMMAND unit_tests)
if(ROUNDEL_SANITIZERS STREQUAL "thread")
  # The simulator and the kernels have no threads.
  set_tests_properties(unit PROPERTIES ENVIRONMENT GTEST_FILTER=-Simulator.*:*Kernel*)
elseif(ROUNDEL_SANITIZERS)
  # The planted bugs only test the simulator, and need thousands of schedules.
  set_tests_properties(unit PROPERTIES ENVIRONMENT GTEST_FILTER=-Simulator.Catches*)
else()
  set_tests_properties(unit PROPERTIES ENVIRONMENT SIMULATED_SCHEDULES=1500)
  add_test(NAME simulator COMMAND unit_tests --gtest_filter=Simulator.FindsNoViolation*)
  set_tests_properties(simulator PROPERTIES LABELS long ENVIRONMENT SIMULATED_SCHEDULES=10000)
endif()

# Every rank of a job runs this program, which uses nothing but the C API.
roundel_test_program(job_tests
  SOURCES bindings/c/c_api_test.cc bindings/c/rendezvous_test.cc
          ops/collectives/collectives_test.cc runtime/gradients/guard_test.cc
          runtime/gradients/reducer_test.cc
          runtime/groups_test.cc runtime/plans_test.cc support/job_main.cc
  USES roundel Threads::Threads)
# Unlike the other tests, it runs many times.
target_compile_options(job_tests PRIVATE $<$<CONFIG:Release>:-O1>)

# Open MPI is not instrumented and does not free all that it allocates.
set(mpi_environment ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS=ignore_noninstrumented_modules=1)
function(roundel_job_test name)
  add_test(NAME ${name} COMMAND roundelrun ${ARGN} $<TARGET_FILE:job_tests>
                              --gtest_filter=-Gpu*:RealLibraries.*)
  if(name MATCHES "mpi")
    set_tests_properties(${name} PROPERTIES ENVIRONMENT "${mpi_environment}")
  endif()
endfunction()

set(sizes 1 2 3 5 8)
if(ROUNDEL_SANITIZERS)
  set(sizes 2 5)
endif()
foreach(transport shm mpi tcp)
  foreach(ranks ${sizes})
    roundel_job_test(${transport}.${ranks} -np ${ranks} -x ROUNDEL_CPU_OPERATIONS=${transport})
  endforeach()
endforeach()
# Shared memory within pretend hosts, and a network transport between them. From 6 ranks, with relays.
foreach(network mpi gloo)
  roundel_job_test(${network}.2+2 --${network} -np 4 -H 127.0.0.2:2,127.0.0.3:2)
  roundel_job_test(${network}.1+2+3 --${network} -np 6 -H 127.0.0.2:1,127.0.0.3:2,127.0.0.4:3
                   -x ROUNDEL_RELAY_RANKS=6)
  if(ROUNDEL_SANITIZERS)
    continue()
  endif()
  roundel_job_test(${network}.3+2+2 --${network} -np 7 -H 127.0.0.2:3,127.0.0.3:2,127.0.0.4:2
                   -x ROUNDEL_RELAY_RANKS=6)
endforeach()
if(ROUNDEL_SANITIZERS)
  set_tests_properties(mpi.5 tcp.5 mpi.1+2+3 gloo.2+2 PROPERTIES LABELS long)
else()
  set_tests_properties(mpi.5 mpi.8 tcp.8 mpi.3+2+2 PROPERTIES LABELS long)
endif()

# The sanitizers have an operator new of their own.
if(NOT ROUNDEL_SANITIZERS)
  roundel_test_program(allocation_test
    SOURCES bindings/c/allocation_test.cc USES roundel GTest::gtest_main)
  add_test(NAME allocation COMMAND roundelrun -np 2 $<TARGET_FILE:allocation_test>)
endif()

add_custom_target(test_programs DEPENDS unit_tests job_tests roundelrun)

if(TARGET roundel_nccl)
  include(ops/cuda/tests.cmake)
endif()
