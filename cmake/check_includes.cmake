# Run by the targets of layers.cmake. Fails if one of FILES, which make up LAYER, includes a header
# of the project from any folder other than LAYER and those in USES.
cmake_minimum_required(VERSION 3.25)

cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH root)
set(allowed ${LAYER} ${USES})
foreach(file ${FILES})
  file(STRINGS ${file} includes REGEX "^ *# *include")
  foreach(include ${includes})
    string(REGEX REPLACE "^[^\"<]*[\"<]([^\">]*).*" "\\1" header "${include}")
    cmake_path(GET header PARENT_PATH folder)
    if((include MATCHES "\"" OR EXISTS ${root}/${header}) AND NOT folder IN_LIST allowed)
      list(JOIN allowed ", " names)
      message(SEND_ERROR "${file} includes ${header}, but ${LAYER} may only include from: ${names}")
    endif()
  endforeach()
endforeach()
