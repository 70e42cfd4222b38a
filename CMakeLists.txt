cmake_minimum_required(VERSION 3.24)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(tutti VERSION ${version} LANGUAGES CXX)

option(TUTTI_ENGINE "Build the half that needs LibTorch" ON)
option(TUTTI_TESTS "Build the C++ tests" OFF)
option(TUTTI_EXAMPLES "Build the C++ examples" OFF)
option(TUTTI_WERROR "Treat warnings as errors" OFF)
option(TUTTI_UNITY "Compile many files as one, which is faster for a whole build and slower for an edit" ON)
option(TUTTI_WHEEL "Build one PyTorch version's part of the wheel that serves several" OFF)
option(TUTTI_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

include(cmake/toolchain.cmake)
include(cmake/sources.cmake)

# Plain data in and out. No LibTorch header is on this target's include path.
set(plain_folders config ir cluster rules plan codegen distributed/wire observe)
tutti_glob(plain_sources src ${plain_folders})
tutti_add_objects(tutti_plain ${plain_sources})
target_include_directories(tutti_plain PUBLIC include src)
target_link_libraries(tutti_plain PUBLIC Threads::Threads)

if(TUTTI_ENGINE)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  include(cmake/torch.cmake)
  # Both halves pass std::string to each other, so the plain one follows PyTorch's ABI too.
  target_compile_definitions(tutti_plain PUBLIC _GLIBCXX_USE_CXX11_ABI=${TORCH_CXX11_ABI})

  set(engine_folders kernels devices distributed/transport runtime distributed/execution backend)
  include(cmake/library.cmake)
  include(cmake/sim.cmake)
  include(cmake/cuda.cmake)
  include(cmake/python.cmake)
  include(cmake/install.cmake)

  if(TUTTI_EXAMPLES)
    add_subdirectory(examples)
  endif()
endif()

if(TUTTI_TESTS)
  enable_testing()
  include(cmake/tests.cmake)
  add_subdirectory(benchmarks)
endif()
