# The libraries of the Python wheel. The top-level CMakeLists.txt adds bindings/c, which always builds.

# A library that a framework calls into, and that the framework's Python package loads.
function(roundel_framework_library target)
  add_library(${target} MODULE ${ARGN})
  target_link_libraries(${target} PRIVATE roundel Python::Module Threads::Threads ${CMAKE_DL_LIBS})
  target_compile_definitions(${target} PRIVATE Py_LIMITED_API=0x030B0000)
  target_link_options(${target} PRIVATE
                      LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  if(SKBUILD)
    set_target_properties(${target} PROPERTIES INSTALL_RPATH $ORIGIN)
    install(TARGETS ${target} DESTINATION roundel/_lib)
  endif()
endfunction()

add_subdirectory(tensorflow)
add_subdirectory(xla)
add_subdirectory(python)
