roundel_framework_library(roundel_tensorflow
  api.cc call.cc gradients.cc kernels.cc pending_ops.cc xla_config.cc xla_targets.cc
  ../xla/custom_call.cc)
