# GoogleTest programs, each linked with no more than it tests.

find_package(GTest CONFIG QUIET)
if(NOT TARGET GTest::gmock_main)
  include(FetchContent)
  FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.15.2 GIT_SHALLOW ON)
  set(INSTALL_GTEST OFF)
  FetchContent_MakeAvailable(googletest)
  foreach(target gtest gtest_main gmock gmock_main)
    target_compile_options(${target} PRIVATE -w)
  endforeach()
endif()

add_library(test_environment OBJECT tests/cpp/environment.cpp)
target_link_libraries(test_environment PRIVATE tutti_plain GTest::gmock_main)

# A test program made of the given FOLDERS of tests/cpp, linked with OBJECTS after them, and with LIBRARIES.
function(tutti_add_tests name)
  cmake_parse_arguments(arg "" "" "FOLDERS;OBJECTS;LIBRARIES" ${ARGN})
  tutti_glob(sources tests/cpp ${arg_FOLDERS})
  if(NOT sources)
    add_custom_target(${name})
    return()
  endif()
  # CMake links given objects before those it compiles, which would let AVX copies of inline functions come first.
  tutti_add_objects(${name}_objects ${sources})
  target_include_directories(${name}_objects PRIVATE tests/cpp)
  target_compile_options(${name}_objects PRIVATE $<$<CONFIG:Release>:-O1>)
  target_link_libraries(${name}_objects PUBLIC ${arg_LIBRARIES} GTest::gmock_main)

  add_executable(${name} $<TARGET_OBJECTS:${name}_objects> ${arg_OBJECTS} $<TARGET_OBJECTS:test_environment>)
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gmock_main)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

option(TUTTI_RACES "Build race_tests, with ThreadSanitizer, in place of the engine's other tests" OFF)

tutti_add_tests(plain_tests FOLDERS ${plain_folders} LIBRARIES tutti_plain)
if(TUTTI_RACES)
  include(${CMAKE_CURRENT_LIST_DIR}/races.cmake)
elseif(TUTTI_ENGINE)
  tutti_add_tests(engine_tests FOLDERS ${engine_folders} OBJECTS ${tutti_objects} LIBRARIES tutti_internals tutti_sim)
  tutti_add_tests(api_tests FOLDERS api LIBRARIES tutti::tutti)
  tutti_add_tests(sim_tests FOLDERS sim LIBRARIES tutti_sim)

  # Never built here. It gives clang-tidy their commands.
  tutti_glob(race_test_sources tests/cpp races)
  add_library(race_tests_to_lint OBJECT EXCLUDE_FROM_ALL ${race_test_sources})
  target_include_directories(race_tests_to_lint PRIVATE tests/cpp)
  target_link_libraries(race_tests_to_lint PRIVATE tutti_internals GTest::gmock_main)
endif()

# The Python tests compile it. This gives clang-tidy its command.
add_library(emulation_to_lint OBJECT EXCLUDE_FROM_ALL tests/cpp/emulation/blocks.cpp)

# libFuzzer comes with Clang. In any other folder this is never built, and gives clang-tidy its command.
option(TUTTI_FUZZ "Link plan_fuzzer with libFuzzer" OFF)
add_executable(plan_fuzzer EXCLUDE_FROM_ALL tests/cpp/fuzz/plan_fuzzer.cpp)
target_include_directories(plan_fuzzer PRIVATE tests/cpp benchmarks)
target_link_libraries(plan_fuzzer PRIVATE tutti_plain)
if(TUTTI_FUZZ)
  target_compile_options(tutti_plain PUBLIC -fsanitize=fuzzer-no-link)
  tutti_glob(fuzzed_sources src distributed/wire)
  set_source_files_properties(${fuzzed_sources} PROPERTIES COMPILE_OPTIONS -O1)
  target_link_options(plan_fuzzer PRIVATE -fsanitize=fuzzer)
endif()
