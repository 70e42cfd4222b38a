# The install prefix is the Python package's folder. A C++ project finds it with CMAKE_PREFIX_PATH set to that folder.

include(CMakePackageConfigHelpers)

set(installed_libraries tutti tutti_sim ${optional_libraries} ${extensions})
# PyTorch is normally the folder next door. A build from source also has the paths that it was linked against.
if(TUTTI_WHEEL)
  string(REGEX REPLACE "^([0-9]+)\\.([0-9]+).*" "_torch_\\1_\\2" library_folder ${TORCH_VERSION})
  set_target_properties(${installed_libraries} PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/../../torch/lib")
else()
  set(library_folder .)
  set(built_for_version ${TORCH_VERSION})
  set(built_for_root ${TORCH_ROOT})
  set(built_for_prefix ${TORCH_PYTHON_PREFIX})
  set_target_properties(${installed_libraries} PROPERTIES
    INSTALL_RPATH "$ORIGIN;$ORIGIN/../torch/lib;${TORCH_ROOT}/lib" INSTALL_RPATH_USE_LINK_PATH ON)
endif()
# Otherwise CMake pads the build's RPATH with empty entries, each of which means the working directory.
set_target_properties(${installed_libraries} PROPERTIES BUILD_WITH_INSTALL_RPATH ON)

install(TARGETS ${installed_libraries} LIBRARY DESTINATION ${library_folder})
install(FILES ${package_dir}/_build_info.py DESTINATION ${library_folder})
install(DIRECTORY include/tutti DESTINATION include)

configure_file(${CMAKE_CURRENT_LIST_DIR}/tutti-config.cmake.in tutti-config.cmake @ONLY)
write_basic_package_version_file(tutti-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES
  ${PROJECT_BINARY_DIR}/tutti-config.cmake
  ${PROJECT_BINARY_DIR}/tutti-config-version.cmake
  ${CMAKE_CURRENT_LIST_DIR}/torch_target.cmake
  DESTINATION cmake)
