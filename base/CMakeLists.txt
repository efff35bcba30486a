add_library(roundel_base STATIC
  descriptor.cc dtype.cc environment.cc error.cc file.cc log.cc process_limits.cc settings.cc
  tensor_view.cc text.cc thread.cc thread_activity.cc wire.cc)
target_link_libraries(roundel_base PUBLIC Boost::headers Threads::Threads)
target_compile_definitions(roundel_base PUBLIC ROUNDEL_VERSION="${PROJECT_VERSION}")
