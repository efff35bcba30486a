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
# scripts/release leaves that to auditwheel, which gives the copy a name of its own.
get_target_property(hwy_type hwy::hwy TYPE)
if(ROUNDEL_CARRY_HIGHWAY AND hwy_type STREQUAL "SHARED_LIBRARY")
  install(FILES $<TARGET_FILE:hwy::hwy> DESTINATION roundel/_lib
          RENAME $<TARGET_SONAME_FILE_NAME:hwy::hwy>)
endif()

foreach(library notice IN ZIP_LISTS ROUNDEL_LIBRARIES ROUNDEL_NOTICE_FILES)
  install(FILES ${notice} DESTINATION ${SKBUILD_METADATA_DIR}/licenses RENAME ${library})
endforeach()
