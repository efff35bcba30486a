roundel_binding(roundel_python native/exports.map
  native/block.cc native/collectives.cc native/fast_path.cc native/framework.cc native/guard.cc
  native/job.cc native/module.cc native/python.cc native/reducer.cc native/store.cc native/tensors.cc
  native/threads.cc
  native/gradient_state.cc native/hooks.cc)
target_link_libraries(roundel_python PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(roundel_python PROPERTIES OUTPUT_NAME _native PREFIX "" SUFFIX .abi3.so)
