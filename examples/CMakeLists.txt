# In a project of your own, this needs only find_package(tutti REQUIRED) before it.
add_executable(autoencoder autoencoder.cpp support/gzip.cpp support/mnist.cpp support/png.cpp)
target_link_libraries(autoencoder PRIVATE tutti::tutti)
