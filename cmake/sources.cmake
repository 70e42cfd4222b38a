# Sources are found by folder, so adding a file needs no edit to the build.

# Sets `result` to the .cpp files under each of the given folders of `root`.
function(tutti_glob result root)
  list(TRANSFORM ARGN REPLACE ".+" "${PROJECT_SOURCE_DIR}/${root}/\\0/*.cpp" OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

# Sets `result` to the unity group of a source. Each group is compiled as one file, so that LibTorch's headers are read,
# and the common templates compiled, once for all of it. No two files of a group may give a private name two meanings.
function(tutti_unity_group result source)
  set(groups
    "src/backend/=backend"
    "src/runtime/ops/=ops"
    "src/(runtime/gpu|devices|kernels|distributed/transport)/=devices"
    "src/(runtime|distributed/execution)/=runtime"
    "src/plan/=plan"
    "src/(config|ir|cluster|rules|codegen|distributed/wire|observe)/=tables")
  string(REGEX REPLACE "^(.*/)?([^/]+)/[^/]+$" "\\2" group ${source})
  string(REPLACE "${PROJECT_SOURCE_DIR}/" "" source ${source})
  foreach(entry IN LISTS groups)
    string(REPLACE "=" ";" entry ${entry})
    list(GET entry 0 pattern)
    if(source MATCHES "^${pattern}")
      list(GET entry 1 group)
      break()
    endif()
  endforeach()
  set(${result} ${group} PARENT_SCOPE)
endfunction()

function(tutti_unite target)
  if(NOT TUTTI_UNITY)
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  # GCC takes an included source for a header. And it spends a tenth of its time collecting garbage in a small heap.
  target_compile_options(${target} PRIVATE
    "$<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage;--param=ggc-min-heapsize=1048576>")
  get_target_property(sources ${target} SOURCES)
  # The kernels are tuned with what the compiler inlines into each file by itself.
  list(FILTER sources EXCLUDE REGEX "\\.isa\\.cpp$")
  foreach(source IN LISTS sources)
    tutti_unity_group(group ${source})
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
