cmake_minimum_required(VERSION 3.24)
project(train LANGUAGES CXX)

find_package(tutti REQUIRED)
add_executable(train train.cpp)
target_link_libraries(train PRIVATE tutti::tutti)
