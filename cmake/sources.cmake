# Sources are found by folder, so adding a file needs no edit to the build.

# Sets `result` to the .cpp files under each of the given folders of `root`.
function(tutti_glob result root)
  list(TRANSFORM ARGN REPLACE ".+" "${PROJECT_SOURCE_DIR}/${root}/\\0/*.cpp" OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

# With TUTTI_UNITY, and in an installation, each folder of the target's is compiled as one file, so that LibTorch's
# headers are read once for all of it. No two files of a folder may therefore give a private name two meanings.
function(tutti_unite target)
  if(NOT TUTTI_UNITY AND NOT SKBUILD)
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  # GCC takes an included source for a header.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources EXCLUDE REGEX "\\.isa\\.cpp$")
  foreach(source IN LISTS sources)
    string(REGEX REPLACE "^(.*/)?([^/]+)/([^/]+)/[^/]+$" "\\2_\\3" group ${source})
    # These folders are too small to pay for reading those headers again.
    string(REGEX REPLACE "^backend_(api|device|ops|trace)$" "src_backend" group ${group})
    string(REGEX REPLACE "^runtime_cpu$" "src_runtime" group ${group})
    string(REGEX REPLACE "^runtime_comm$" "runtime_exec" group ${group})
    string(MAKE_C_IDENTIFIER ${group} group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# An object library of the given sources, of which there may be none. Unlike an archive, it keeps the files that
# only register something and are never referred to.
function(tutti_add_objects name)
  if(NOT ARGN)
    set(ARGN ${PROJECT_BINARY_DIR}/empty.cpp)
    file(CONFIGURE OUTPUT ${ARGN} CONTENT "")
  endif()
  add_library(${name} OBJECT ${ARGN})
  tutti_unite(${name})
endfunction()
