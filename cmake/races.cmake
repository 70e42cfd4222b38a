# `race_tests`: the runtime and the devices under ThreadSanitizer, for a build folder of its own with no build type.
# What only one thread runs at a time, and sim, which stands for a driver, are neither instrumented nor optimised.

tutti_glob(race_sources src runtime devices distributed/transport distributed/execution)
list(FILTER race_sources EXCLUDE REGEX "/(speeds|gpu/(attention[a-z_]*|generator_loan|norms|rnn)|ops/((attention|rnn)_[a-z]*|(portable|positional|ragged)_ops))\\.cpp$")
tutti_glob(race_test_sources tests/cpp races)
tutti_add_objects(race_objects ${race_sources} ${race_test_sources} tests/cpp/runtime/descent.cpp)
target_include_directories(race_objects PRIVATE tests/cpp)
target_compile_options(race_objects PRIVATE -fsanitize=thread -O1 -g1)
target_link_libraries(race_objects PRIVATE tutti_internals GTest::gmock_main)

# The baseline kernels stand in for those of every instruction set.
tutti_glob(race_kernel_sources src kernels)
tutti_add_objects(race_kernels ${race_kernel_sources})
target_compile_definitions(race_kernels PRIVATE CPU_CAPABILITY=DEFAULT CPU_CAPABILITY_DEFAULT AVX2=DEFAULT AVX512=DEFAULT)
set_source_files_properties(src/runtime/generated/interpreter.cpp PROPERTIES COMPILE_DEFINITIONS "AVX2=DEFAULT;AVX512=DEFAULT"
                            SKIP_PRECOMPILE_HEADERS ON)
target_compile_options(race_kernels PRIVATE -fsanitize=thread -O1 -g1)
target_link_libraries(race_kernels PRIVATE tutti_internals)

set(standard_headers <algorithm> <functional> <map> <memory> <string> <unordered_map> <variant> <vector>)
target_precompile_headers(tutti_plain PRIVATE ${standard_headers})
target_precompile_headers(race_objects PRIVATE <ATen/core/Tensor.h> <future> <random>)
target_precompile_headers(tutti_sim PRIVATE <ATen/core/Tensor.h> <torch/library.h>)

add_executable(race_tests $<TARGET_OBJECTS:race_objects> $<TARGET_OBJECTS:race_kernels> $<TARGET_OBJECTS:tutti_plain>)
target_link_libraries(race_tests PRIVATE tutti_internals tutti_sim GTest::gmock_main)
target_link_options(race_tests PRIVATE -fsanitize=thread)

# OpenMP's barriers are invisible to the sanitizer, so each device gets one thread. The speeds that it makes up
# must not reach the user's cache.
add_test(NAME race_tests COMMAND race_tests --gtest_brief=1)
set_tests_properties(race_tests PROPERTIES TIMEOUT 600 ENVIRONMENT
  "OMP_THREAD_LIMIT=1;OMP_NUM_THREADS=1;XDG_CACHE_HOME=${PROJECT_BINARY_DIR}/cache;TSAN_OPTIONS=halt_on_error=1")
