# The generated half of the Python package: the extension `tutti._C`, and `tutti._build_info`.

set(TUTTI_OTHER_PYTHONS "" CACHE STRING "Further interpreters to build the extension for")

configure_file(${CMAKE_CURRENT_LIST_DIR}/_build_info.py.in ${package_dir}/_build_info.py @ONLY)

file(GLOB binding_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/*.cpp)
find_library(torch_python torch_python PATHS ${TORCH_ROOT}/lib ${TORCH_PYTHON_PREFIX}/lib
             NO_DEFAULT_PATH NO_CACHE REQUIRED)

# Types pass between two extensions only if their pybind11 agrees, so PyTorch's own copy comes first.
get_target_property(torch_includes tutti::torch INTERFACE_INCLUDE_DIRECTORIES)
find_path(torch_pybind11 pybind11/pybind11.h PATHS ${torch_includes} NO_DEFAULT_PATH NO_CACHE)
if(NOT torch_pybind11)
  find_package(pybind11 CONFIG REQUIRED HINTS ${Python_SITELIB}/pybind11)
endif()

# PyTorch's headers and the symbols of libtorch_python are the same for every version of Python.
function(tutti_add_extension target headers suffix)
  add_library(${target} MODULE ${binding_sources})
  tutti_unite(${target})
  set_target_properties(${target} PROPERTIES PREFIX "" OUTPUT_NAME _C SUFFIX ${suffix} LIBRARY_OUTPUT_DIRECTORY ${package_dir})
  target_include_directories(${target} PRIVATE src)
  target_include_directories(${target} SYSTEM PRIVATE ${headers})
  # It only passes calls on, and pybind11 takes long to optimise.
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
  target_link_libraries(${target} PRIVATE tutti::tutti tutti_openmp ${torch_python} $<TARGET_NAME_IF_EXISTS:pybind11::headers>)
  set(extensions ${extensions} ${target} PARENT_SCOPE)
endfunction()

tutti_add_extension(tutti_python "${Python_INCLUDE_DIRS}" .${Python_SOABI}.so)
foreach(python IN LISTS TUTTI_OTHER_PYTHONS)
  execute_process(
    COMMAND ${python} -c "import sysconfig as s; print(s.get_path('include'), s.get_config_var('SOABI'), sep=';', end='')"
    OUTPUT_VARIABLE facts COMMAND_ERROR_IS_FATAL ANY)
  list(POP_FRONT facts headers abi)
  if(NOT abi STREQUAL Python_SOABI)
    tutti_add_extension(tutti_${abi} ${headers} .${abi}.so)
  endif()
endforeach()
