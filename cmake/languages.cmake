# Enables C and C++. Without a compiler CMake can look for nothing else, so this error names all
# that the build needs.

include(CheckLanguage)

set(has_compilers TRUE)
foreach(language C CXX)
  if(NOT DEFINED CMAKE_${language}_COMPILER)
    check_language(${language})
    if(NOT CMAKE_${language}_COMPILER)
      set(has_compilers FALSE)
    endif()
    # The result lacks the arguments that $CC or $CXX may have.
    unset(CMAKE_${language}_COMPILER)
    unset(CMAKE_${language}_COMPILER CACHE)
  endif()
endforeach()

if(NOT has_compilers)
  message(FATAL_ERROR "Roundel cannot be built without a C++20 compiler and some libraries. "
                      "On Debian or Ubuntu, run:\n  sudo apt-get install g++ libboost-dev "
                      "libcli11-dev libhwy-dev libsodium-dev libyaml-cpp-dev nlohmann-json3-dev "
                      "python3-dev")
endif()
enable_language(C CXX)
