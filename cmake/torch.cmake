# Finds the PyTorch of the Python interpreter, and defines the targets `tutti::torch` and `tutti_openmp`.
# find_package(Torch) would ask for a CUDA toolkit, which tutti doesn't need.

set(describe_torch ${CMAKE_CURRENT_LIST_DIR}/describe_torch.py)
set(torch_facts ${PROJECT_BINARY_DIR}/torch_facts.cmake)

# Importing PyTorch takes seconds, so the answer is kept for as long as this key stays the same.
function(tutti_torch_key result)
  file(TIMESTAMP "${TORCH_ROOT}/version.py" installed)
  file(SHA1 ${describe_torch} script)
  set(${result} "${Python_EXECUTABLE}|$ENV{PYTHONPATH}|${installed}|${script}" PARENT_SCOPE)
endfunction()

include(${torch_facts} OPTIONAL)
tutti_torch_key(key)
if(NOT key STREQUAL "${TUTTI_TORCH_KEY}" OR NOT EXISTS ${torch_facts})
  # pip isolates a build through PYTHONPATH. With -E the interpreter sees the user's own packages again.
  foreach(flag -B -E)
    execute_process(COMMAND ${Python_EXECUTABLE} ${flag} ${describe_torch}
                    OUTPUT_FILE ${torch_facts} ERROR_VARIABLE complaint RESULT_VARIABLE failed)
    if(NOT failed)
      break()
    endif()
  endforeach()
  if(failed)
    file(REMOVE ${torch_facts})
    message(FATAL_ERROR "tutti is compiled for the PyTorch that it will run with, and ${Python_EXECUTABLE} cannot "
                        "import one. Install PyTorch 2.11 or later, then run: pip install --no-build-isolation .\n"
                        "${complaint}")
  endif()
  include(${torch_facts})
  tutti_torch_key(key)
  set(TUTTI_TORCH_KEY "${key}" CACHE INTERNAL "")
endif()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${TORCH_ROOT}/version.py ${describe_torch})

if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "tutti needs PyTorch 2.11 or later, and ${TORCH_ROOT} holds ${TORCH_VERSION}.")
endif()
message(STATUS "PyTorch ${TORCH_VERSION}: ${TORCH_ROOT}")

include(${CMAKE_CURRENT_LIST_DIR}/torch_target.cmake)
tutti_import_torch(${TORCH_ROOT} ${TORCH_PYTHON_PREFIX} ${TORCH_CXX11_ABI})

# at::parallel_for is inline OpenMP. -fopenmp stays off the link line, where it would add the compiler's runtime to
# PyTorch's: two runtimes have two thread pools and don't see each other's thread counts.
add_library(tutti_openmp INTERFACE)
if(TORCH_OPENMP)
  target_link_libraries(tutti_openmp INTERFACE ${TORCH_OPENMP})
  if(CMAKE_CXX_COMPILER_ID MATCHES Clang AND TORCH_OPENMP MATCHES "/libgomp[^/]*$")
    message(WARNING "Clang cannot generate code for this PyTorch's OpenMP runtime, so tutti's own kernels will use "
                    "one core of each device. Build with CXX=g++ for full speed.")
  else()
    target_compile_options(tutti_openmp INTERFACE -fopenmp)
  endif()
endif()
