# The layers of the tree, and which may include which. docs/internals/architecture.md draws them.
#
# A layer is one folder, without its subfolders. Its files may include their own folder and the
# layers after USES, which must be declared before it. So no include can point up or form a cycle.

add_custom_target(check_layers ALL)

# Makes a target, such as layer_ops_kernels, whose build fails at an include that is not allowed.
function(roundel_layer folder)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "" "USES")
  foreach(used ${layer_USES})
    string(MAKE_C_IDENTIFIER layer_${used} used_target)
    if(NOT TARGET ${used_target})
      message(FATAL_ERROR "The layer ${folder} uses ${used}, which is not declared before it.")
    endif()
  endforeach()

  string(MAKE_C_IDENTIFIER layer_${folder} target)
  set(stamp ${PROJECT_BINARY_DIR}/${target}.checked)
  set(script ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/check_includes.cmake)
  file(GLOB files CONFIGURE_DEPENDS ${folder}/*.h ${folder}/*.cc ${folder}/*.cu)
  add_custom_command(OUTPUT ${stamp}
    COMMAND ${CMAKE_COMMAND} -DLAYER=${folder} "-DUSES=${layer_USES}" "-DFILES=${files}" -P ${script}
    COMMAND ${CMAKE_COMMAND} -E touch ${stamp}
    DEPENDS ${files} ${script}
    COMMENT "Checking the includes of ${folder}" VERBATIM)
  add_custom_target(${target} DEPENDS ${stamp})
  add_dependencies(check_layers ${target})
endfunction()

roundel_layer(third_party)
roundel_layer(base)

roundel_layer(net USES base)
roundel_layer(net/bootstrap USES base net)

roundel_layer(process_sets USES base)

roundel_layer(controller USES base process_sets)
roundel_layer(controller/relay USES base process_sets controller)

set(below_ops base net process_sets)
roundel_layer(ops USES base)
roundel_layer(ops/kernels USES base)
roundel_layer(ops/transport USES base)
roundel_layer(ops/transport/shm USES base ops/transport)
roundel_layer(ops/transport/tcp USES ${below_ops} ops/transport)
roundel_layer(ops/transport/mpi USES ${below_ops} ops ops/transport)
roundel_layer(ops/collectives USES ${below_ops} ops ops/kernels ops/transport
                                   ops/transport/shm)
roundel_layer(ops/cuda USES ${below_ops} ops ops/kernels ops/transport ops/collectives)

set(below_runtime ${below_ops} net/bootstrap controller controller/relay ops ops/kernels
                  ops/transport ops/transport/shm ops/transport/tcp ops/transport/mpi
                  ops/collectives ops/cuda)
roundel_layer(runtime/init USES ${below_runtime})
roundel_layer(runtime/profiling USES ${below_runtime} runtime/init)
roundel_layer(runtime/store USES ${below_runtime} runtime/init)
roundel_layer(runtime/negotiation USES ${below_runtime} runtime/init runtime/profiling)
roundel_layer(runtime/inspection USES ${below_runtime} runtime/init)
roundel_layer(runtime USES ${below_runtime} runtime/init runtime/profiling runtime/store
                           runtime/negotiation runtime/inspection)
roundel_layer(runtime/gradients USES ${below_runtime} runtime)

# The other bindings reach the runtime through <roundel.h> alone.
roundel_layer(bindings/c/include)
roundel_layer(bindings/c USES base net runtime runtime/init runtime/gradients)
roundel_layer(bindings/common)
roundel_layer(bindings/xla USES third_party bindings/common)
roundel_layer(bindings/tensorflow USES third_party bindings/common bindings/xla)
roundel_layer(bindings/python/native USES third_party bindings/common)

set(below_launcher base net net/bootstrap process_sets)
roundel_layer(launcher/common USES ${below_launcher})
roundel_layer(launcher/cli USES ${below_launcher})
roundel_layer(launcher/agent USES ${below_launcher} launcher/common)
list(APPEND below_launcher launcher/common launcher/cli launcher/agent)
roundel_layer(launcher/job USES ${below_launcher})
roundel_layer(launcher/elastic USES ${below_launcher} launcher/job)
roundel_layer(launcher USES ${below_launcher} launcher/job launcher/elastic)

# A folder that has no line above would escape the check.
foreach(top third_party base net process_sets controller ops runtime bindings launcher)
  file(GLOB_RECURSE files RELATIVE ${PROJECT_SOURCE_DIR} ${top}/*.h ${top}/*.cc ${top}/*.cu)
  foreach(file ${files})
    cmake_path(GET file PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER layer_${folder} target)
    if(NOT TARGET ${target})
      message(FATAL_ERROR "Add the folder ${folder} to cmake/layers.cmake.")
    endif()
  endforeach()
endforeach()
