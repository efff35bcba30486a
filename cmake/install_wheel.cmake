# The wheel's native files. They need nothing of the machine but its C and C++ libraries.

# A wheel cannot hold the links of a versioned library.
set_property(TARGET roundel PROPERTY SOVERSION)
set_target_properties(roundel PROPERTIES INSTALL_RPATH $ORIGIN)
set_target_properties(roundel_python PROPERTIES INSTALL_RPATH $ORIGIN/_lib)

install(TARGETS roundel_python DESTINATION roundel)
install(TARGETS roundel ${ROUNDEL_PLUGINS} DESTINATION roundel/_lib)
install(TARGETS roundelrun DESTINATION ${SKBUILD_SCRIPTS_DIR})

# Python finds its start-up hooks only at the top of site-packages.
install(FILES bindings/python/startup/roundel.pth bindings/python/startup/_roundel_torch_backend.py
        DESTINATION .)

# Debian and Ubuntu have Highway only as a shared library, so the wheel carries a copy.
get_target_property(hwy_type hwy::hwy TYPE)
if(hwy_type STREQUAL "SHARED_LIBRARY")
  install(FILES $<TARGET_FILE:hwy::hwy> DESTINATION roundel/_lib
          RENAME $<TARGET_SONAME_FILE_NAME:hwy::hwy>)
endif()

# The terms of the libraries that are compiled in or carried.
foreach(package libhwy-dev libboost-dev libcli11-dev libsodium-dev libyaml-cpp-dev
                nlohmann-json3-dev)
  if(EXISTS /usr/share/doc/${package}/copyright)
    file(REAL_PATH /usr/share/doc/${package}/copyright notice)
    install(FILES ${notice} DESTINATION ${SKBUILD_METADATA_DIR}/licenses RENAME ${package})
  endif()
endforeach()
