# `sim`, an imitation of CUDA. It ships beside libtutti, which is not linked with it and loads it when a pool asks.

tutti_glob(sim_sources src sim)
add_library(tutti_sim SHARED ${sim_sources})
tutti_unite(tutti_sim)
set_target_properties(tutti_sim PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package_dir})
target_include_directories(tutti_sim PUBLIC src)
target_link_libraries(tutti_sim PUBLIC tutti::torch Threads::Threads)
# PyTorch keeps pointers to its kernels and deleters, so it must never be unloaded.
target_link_options(tutti_sim PRIVATE LINKER:--no-undefined LINKER:-z,nodelete)
add_dependencies(tutti tutti_sim)
