# The libraries of the Python wheel. The top-level CMakeLists.txt adds bindings/c, which always builds.

# A module that Python loads. It may use the headers of bindings/common and Python's stable ABI.
function(roundel_binding target exports)
  add_library(${target} MODULE ${ARGN})
  target_link_libraries(${target} PRIVATE roundel Boost::headers Python::Module)
  target_compile_definitions(${target} PRIVATE Py_LIMITED_API=0x03090000)
  target_link_options(${target} PRIVATE
                      LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/${exports})
endfunction()

# A binding that a framework calls into. The wheel installs it beside libroundel.so.
function(roundel_framework_library target)
  roundel_binding(${target} exports.map ${ARGN})
  target_link_libraries(${target} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  if(SKBUILD)
    set_target_properties(${target} PROPERTIES INSTALL_RPATH $ORIGIN)
    install(TARGETS ${target} DESTINATION roundel/_lib)
  endif()
endfunction()

add_subdirectory(tensorflow)
add_subdirectory(xla)
add_subdirectory(python)
