add_library(roundel SHARED
  api.cc api_gradients.cc api_guards.cc api_rendezvous.cc api_store.cc arguments.cc process.cc
  request_tensors.cc requests.cc status.cc)
target_sources(roundel PUBLIC FILE_SET HEADERS BASE_DIRS include FILES include/roundel.h)
target_link_libraries(roundel PRIVATE roundel_engine)

# It cannot be unloaded, since it registers handlers for fork and exit.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(roundel PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
set_target_properties(roundel PROPERTIES SOVERSION 1 LINK_DEPENDS ${exports})

foreach(plugin ${ROUNDEL_PLUGINS})
  add_dependencies(roundel ${plugin})
endforeach()
