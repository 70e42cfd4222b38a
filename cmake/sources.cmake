# Sources are found by folder, so adding a file needs no edit to the build.

# Sets `result` to the .cpp files under each of the given folders of `root`.
function(tutti_glob result root)
  list(TRANSFORM ARGN REPLACE ".+" "${PROJECT_SOURCE_DIR}/${root}/\\0/*.cpp" OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

# An object library of the given sources, of which there may be none. Unlike an archive, it keeps the files that
# only register something and are never referred to.
function(tutti_add_objects name)
  if(NOT ARGN)
    set(ARGN ${PROJECT_BINARY_DIR}/empty.cpp)
    file(CONFIGURE OUTPUT ${ARGN} CONTENT "")
  endif()
  add_library(${name} OBJECT ${ARGN})
endfunction()
