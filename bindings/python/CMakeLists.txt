add_library(roundel_python MODULE native/block.cc native/collectives.cc native/framework.cc
                                  native/job.cc native/module.cc native/python.cc native/shortcut.cc
                                  native/store.cc native/tensors.cc)
roundel_own_headers(roundel_python PRIVATE)
target_link_libraries(roundel_python PRIVATE roundel Boost::headers Python::Module)
target_compile_definitions(roundel_python PRIVATE Py_LIMITED_API=0x030B0000)
target_link_options(roundel_python PRIVATE
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/native/exports.map)
set_target_properties(roundel_python PROPERTIES OUTPUT_NAME _native PREFIX "" SUFFIX .abi3.so)

# A library that a framework calls into, and that its Python package loads.
function(roundel_framework_library framework)
  set(target roundel_${framework})
  list(TRANSFORM ARGN PREPEND ${framework}/ OUTPUT_VARIABLE sources)
  add_library(${target} MODULE ${sources})
  roundel_own_headers(${target} PRIVATE)
  target_link_libraries(${target} PRIVATE roundel Python::Module Threads::Threads ${CMAKE_DL_LIBS})
  target_compile_definitions(${target} PRIVATE Py_LIMITED_API=0x030B0000)
  target_link_options(${target} PRIVATE
                      LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/${framework}/exports.map)
  if(SKBUILD)
    set_target_properties(${target} PROPERTIES INSTALL_RPATH $ORIGIN)
    install(TARGETS ${target} DESTINATION roundel/_lib)
  endif()
endfunction()

roundel_framework_library(jax call.cc failure.cc handler.cc)
roundel_framework_library(tensorflow call.cc definitions.cc flights.cc interrupt.cc kernels.cc
                          tf_api.cc)
