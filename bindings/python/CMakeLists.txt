roundel_binding(roundel_python native/exports.map
  native/block.cc native/collectives.cc native/fast_path.cc native/framework.cc native/job.cc
  native/module.cc native/python.cc native/reducer.cc native/store.cc native/tensors.cc)
set_target_properties(roundel_python PROPERTIES OUTPUT_NAME _native PREFIX "" SUFFIX .abi3.so)
