# Defines `tutti::torch`: the headers and the two libraries of the PyTorch package in `root`, which belongs to the
# Python environment `prefix`. The build and the installed package configuration both use it.
function(tutti_import_torch root prefix cxx11_abi)
  if(TARGET tutti::torch)
    return()
  endif()
  # A wheel holds everything itself. conda keeps some of it in the environment's own lib/ and include/.
  find_library(tutti_torch_cpu torch_cpu PATHS ${root}/lib ${prefix}/lib NO_DEFAULT_PATH NO_CACHE REQUIRED)
  find_library(tutti_c10 c10 PATHS ${root}/lib ${prefix}/lib NO_DEFAULT_PATH NO_CACHE REQUIRED)
  find_path(tutti_headers ATen/ATen.h PATHS ${root}/include ${prefix}/include NO_DEFAULT_PATH NO_CACHE REQUIRED)

  add_library(tutti::torch INTERFACE IMPORTED)
  target_include_directories(tutti::torch INTERFACE ${tutti_headers} ${tutti_headers}/torch/csrc/api/include)
  if(EXISTS ${prefix}/conda-meta)
    target_include_directories(tutti::torch INTERFACE ${prefix}/include)
  endif()
  target_compile_definitions(tutti::torch INTERFACE _GLIBCXX_USE_CXX11_ABI=${cxx11_abi})
  target_link_libraries(tutti::torch INTERFACE ${tutti_torch_cpu} ${tutti_c10})
endfunction()
