roundel_framework_library(roundel_tensorflow
  call.cc definitions.cc interrupt.cc kernels.cc pending_ops.cc tf_api.cc)
