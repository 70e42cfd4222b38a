# In a project of your own, this needs only find_package(tutti REQUIRED) before it.
add_library(example_support OBJECT support/command_line.cpp support/mnist.cpp)
target_link_libraries(example_support PUBLIC tutti::tutti)

foreach(example autoencoder transformer)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE example_support)
  # They spend their time in LibTorch.
  target_compile_options(${example} PRIVATE $<$<CONFIG:Release>:-O0>)
endforeach()

# ProcessGroupGloo.hpp includes Gloo's headers, which PyTorch's wheels lack. Debian has them in libgloo-dev.
find_path(TUTTI_GLOO_HEADERS gloo/context.h)
if(TUTTI_GLOO_HEADERS)
  add_executable(machines machines.cpp)
  target_include_directories(machines SYSTEM PRIVATE ${TUTTI_GLOO_HEADERS})
  target_compile_definitions(machines PRIVATE USE_C10D_GLOO)
  target_link_libraries(machines PRIVATE tutti::tutti)
endif()
