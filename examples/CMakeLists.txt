# In a project of your own, this needs only find_package(tutti REQUIRED) before it.
add_executable(autoencoder autoencoder.cpp support/gzip.cpp support/mnist.cpp support/png.cpp)
target_link_libraries(autoencoder PRIVATE tutti::tutti)

# ProcessGroupGloo.hpp includes Gloo's headers, which PyTorch's wheels lack. Debian has them in libgloo-dev.
find_path(TUTTI_GLOO_HEADERS gloo/context.h)
if(TUTTI_GLOO_HEADERS)
  add_executable(machines machines.cpp)
  target_include_directories(machines SYSTEM PRIVATE ${TUTTI_GLOO_HEADERS})
  target_compile_definitions(machines PRIVATE USE_C10D_GLOO)
  target_link_libraries(machines PRIVATE tutti::tutti)
endif()
