cmake_minimum_required(VERSION 3.25)
project(Roundel
  # Ranks and launcher refuse each other unless it is the same, so any change on the wire needs another.
  VERSION 0.3.0
  DESCRIPTION "Collective operations for training on many processes"
  LANGUAGES NONE)
include(cmake/languages.cmake)

option(ROUNDEL_BUILD_TESTS "Build the tests and the benchmark's baseline" OFF)
option(ROUNDEL_REQUIRE_MPI "Fail without Open MPI, rather than leave its plugin out" OFF)
option(ROUNDEL_REQUIRE_NCCL "Fail without CUDA and NCCL, rather than leave their plugin out" OFF)
set(ROUNDEL_CUDA_ARCHITECTURES 75 80 90 100 120 CACHE STRING
    "GPUs to compile for, oldest first; the first also gets PTX. None leaves NCCL out")
set(ROUNDEL_NOTICES "" CACHE STRING
    "For a wheel: a folder with the libraries' notices, in place of Debian's. NONE leaves them out")
option(ROUNDEL_CARRY_HIGHWAY "For a wheel: include Highway, if that is a shared library" ON)
set(ROUNDEL_SANITIZERS "" CACHE STRING "What to pass to -fsanitize, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(GNUInstallDirs)
include(cmake/compiler.cmake)
include(cmake/kernels.cmake)
include(cmake/layers.cmake)
include(third_party/dependencies.cmake)

# Headers are included by their path from here.
include_directories(${PROJECT_SOURCE_DIR})

add_subdirectory(base)
add_subdirectory(net)
add_subdirectory(process_sets)
add_subdirectory(controller)
add_subdirectory(ops)
add_subdirectory(runtime)
add_subdirectory(bindings/c)
add_subdirectory(launcher)

if(SKBUILD OR ROUNDEL_BUILD_TESTS)
  add_subdirectory(bindings)
endif()
if(ROUNDEL_BUILD_TESTS)
  enable_testing()
  add_subdirectory(test)
  add_subdirectory(benchmarks)
endif()

if(SKBUILD)
  include(cmake/install_wheel.cmake)
else()
  include(cmake/install.cmake)
endif()
