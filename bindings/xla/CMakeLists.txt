roundel_framework_library(roundel_jax call.cc failure.cc handler.cc)
