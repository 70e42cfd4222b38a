# The library for CUDA graphs. It ships beside libtutti, which is not linked with it and loads it when a plan repeats.
# It is left out if PyTorch is not a CUDA build, or if CUDA's headers are neither in its wheels nor under CUDA_HOME.

set(optional_libraries)
if(NOT TORCH_CUDA_HEADERS)
  message(STATUS "CUDA graphs are left out, for lack of a CUDA build of PyTorch or of CUDA's headers")
  return()
endif()

add_library(tutti_cuda SHARED src/capture/cuda_capture.cpp)
set_target_properties(tutti_cuda PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package_dir})
target_include_directories(tutti_cuda PRIVATE src)
target_include_directories(tutti_cuda SYSTEM PRIVATE ${TORCH_CUDA_HEADERS})
# It names no CUDA runtime, and so uses whichever PyTorch has loaded.
target_link_libraries(tutti_cuda PRIVATE tutti::torch ${TORCH_ROOT}/lib/libtorch_cuda.so ${TORCH_ROOT}/lib/libc10_cuda.so)
add_dependencies(tutti tutti_cuda)
set(optional_libraries tutti_cuda)
