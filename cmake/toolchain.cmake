# Compiler and linker settings that every target of the project shares.

include(CheckLinkerFlag)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
# Only the kernels gain from -O3, and they ask for it.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

add_compile_options(-Wall -Wextra $<$<BOOL:${TUTTI_WERROR}>:-Werror>)

# With this analysis, GCC 12 misses a write through a pointer that a callee in the same file has copied out of a struct.
# A masked convolution then takes its unfinished result for a whole one.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-fno-ipa-modref>)

if(TUTTI_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Threads REQUIRED)

find_program(TUTTI_CCACHE ccache)
if(TUTTI_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${TUTTI_CCACHE})
endif()

# The default linker spends seconds on LibTorch's symbol table. An installation links twice and needs no help.
if(NOT SKBUILD AND NOT TUTTI_WHEEL)
  foreach(linker mold lld)
    check_linker_flag(CXX -fuse-ld=${linker} TUTTI_HAS_${linker})
    if(TUTTI_HAS_${linker})
      add_link_options(-fuse-ld=${linker})
      break()
    endif()
  endforeach()
endif()
