roundel_framework_library(roundel_jax call.cc handler.cc)
