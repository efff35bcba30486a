add_library(roundel_python MODULE native/block.cc native/collectives.cc native/framework.cc
                                  native/job.cc native/module.cc native/python.cc native/shortcut.cc
                                  native/store.cc native/tensors.cc)
target_link_libraries(roundel_python PRIVATE roundel Boost::headers Python::Module)
target_compile_definitions(roundel_python PRIVATE Py_LIMITED_API=0x030B0000)
target_link_options(roundel_python PRIVATE
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/native/exports.map)
set_target_properties(roundel_python PROPERTIES OUTPUT_NAME _native PREFIX "" SUFFIX .abi3.so)
