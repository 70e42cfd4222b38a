# The generated half of the Python package: the extension `tutti._C`, and `tutti._build_info`.

configure_file(${CMAKE_CURRENT_LIST_DIR}/_build_info.py.in ${package_dir}/_build_info.py @ONLY)

file(GLOB binding_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/*.cpp)
if(NOT binding_sources)
  add_custom_target(tutti_python DEPENDS tutti)
  return()
endif()

find_library(torch_python torch_python PATHS ${TORCH_ROOT}/lib ${TORCH_PYTHON_PREFIX}/lib
             NO_DEFAULT_PATH NO_CACHE REQUIRED)

Python_add_library(tutti_python MODULE WITH_SOABI ${binding_sources})
tutti_unite(tutti_python)
set_target_properties(tutti_python PROPERTIES OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY ${package_dir})
target_include_directories(tutti_python PRIVATE src)
target_link_libraries(tutti_python PRIVATE tutti::tutti tutti_openmp ${torch_python})

# Types pass between two extensions only if their pybind11 agrees, so PyTorch's own copy comes first.
get_target_property(torch_includes tutti::torch INTERFACE_INCLUDE_DIRECTORIES)
find_path(torch_pybind11 pybind11/pybind11.h PATHS ${torch_includes} NO_DEFAULT_PATH NO_CACHE)
if(NOT torch_pybind11)
  find_package(pybind11 CONFIG REQUIRED HINTS ${Python_SITELIB}/pybind11)
  target_link_libraries(tutti_python PRIVATE pybind11::headers)
endif()
