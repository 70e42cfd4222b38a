add_executable(planning_benchmark planning/main.cpp)
target_link_libraries(planning_benchmark PRIVATE tutti_plain)
target_include_directories(planning_benchmark PRIVATE .)

# The planner's tests use the same synthetic step.
target_include_directories(plain_tests_objects PRIVATE .)
