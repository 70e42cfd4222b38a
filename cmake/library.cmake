# The half that uses LibTorch, and the shared library made of both halves.

add_library(tutti_internals INTERFACE)
target_include_directories(tutti_internals INTERFACE include src)
target_link_libraries(tutti_internals INTERFACE tutti::torch tutti_openmp Threads::Threads)

# ATen's vector types call Sleef, which a wheel has inside torch_cpu and conda has as a library of its own.
if(EXISTS ${TORCH_PYTHON_PREFIX}/conda-meta)
  find_library(sleef sleef PATHS ${TORCH_PYTHON_PREFIX}/lib NO_DEFAULT_PATH NO_CACHE)
  if(sleef)
    target_link_libraries(tutti_internals INTERFACE ${sleef})
  endif()
endif()

target_compile_definitions(tutti_internals INTERFACE TUTTI_VERSION="${version}" TUTTI_HAS_KINETO=${TORCH_HAS_KINETO})

tutti_glob(engine_sources src ${engine_folders})
set(isa_sources ${engine_sources})
list(FILTER isa_sources INCLUDE REGEX "\\.isa\\.cpp$")
list(FILTER engine_sources EXCLUDE REGEX "\\.isa\\.cpp$")

tutti_add_objects(tutti_engine ${engine_sources})
target_link_libraries(tutti_engine PRIVATE tutti_internals)


# A *.isa.cpp file is compiled once for each instruction set, as ATen's kernels are.
set(instruction_sets DEFAULT)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  list(APPEND instruction_sets AVX2 AVX512)
endif()
set(flags_AVX2 -mavx2 -mfma -mf16c)
set(flags_AVX512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c)

# The order matters: the linker keeps the first copy of an inline function, which must be one that every CPU can run.
set(tutti_objects $<TARGET_OBJECTS:tutti_plain> $<TARGET_OBJECTS:tutti_engine>)
foreach(isa IN LISTS instruction_sets)
  string(TOLOWER tutti_isa_${isa} target)
  tutti_add_objects(${target} ${isa_sources})
  target_compile_definitions(${target} PRIVATE CPU_CAPABILITY=${isa} CPU_CAPABILITY_${isa})
  target_compile_options(${target} PRIVATE -O3 ${flags_${isa}})
  target_link_libraries(${target} PRIVATE tutti_internals)
  list(APPEND tutti_objects $<TARGET_OBJECTS:${target}>)
endforeach()

# The generated half of the Python package. The other half is python/tutti.
set(package_dir ${PROJECT_BINARY_DIR}/python/tutti)

add_library(tutti SHARED ${tutti_objects})
add_library(tutti::tutti ALIAS tutti)
set_target_properties(tutti PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package_dir})
target_compile_features(tutti PUBLIC cxx_std_20)
target_include_directories(tutti PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(tutti PUBLIC tutti::torch PRIVATE tutti_internals)
target_link_options(tutti
  PRIVATE LINKER:--no-undefined
  # Loading the library registers the device, so a program needs it even if it only ever says Device("tutti").
  INTERFACE LINKER:--push-state,--no-as-needed $<TARGET_FILE:tutti> LINKER:--pop-state)
