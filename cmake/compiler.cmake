set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Most of the time of the compiler, and of clang-tidy, goes into the same library headers.
option(CMAKE_UNITY_BUILD "Compile each target as one file" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

# The runtime looks for its plugins beside itself, in the build tree as in an installation.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Designated initializers leave out, on purpose, the fields that keep their defaults.
add_compile_options(-Wall -Wextra -Wpedantic -Wconversion -Wsign-conversion -Wnon-virtual-dtor
                    -Wno-missing-field-initializers)
# GCC 12 raises these inside std::variant and std::string, for code that is right.
add_compile_options("$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized;-Wno-restrict>")
# It takes a source file that is compiled along with others for a header.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

if(ROUNDEL_SANITIZERS)
  add_compile_options(-fsanitize=${ROUNDEL_SANITIZERS} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${ROUNDEL_SANITIZERS})
endif()

if(SKBUILD)
  # The process may already hold an older C++ library, as conda's Python often does.
  add_link_options(-static-libstdc++ LINKER:--exclude-libs,libstdc++.a)
  # With a RUNPATH, dlopen would ignore the RPATH of conda's Python, and miss conda's Open MPI.
  add_link_options(LINKER:--disable-new-dtags)
endif()
