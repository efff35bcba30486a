roundel_layer(roundel_base
  SOURCES descriptor.cc dtype.cc environment.cc error.cc file.cc log.cc settings.cc tensor_view.cc
          text.cc thread.cc wire.cc
  USES Threads::Threads)
target_compile_definitions(roundel_base PUBLIC ROUNDEL_VERSION="${PROJECT_VERSION}")
