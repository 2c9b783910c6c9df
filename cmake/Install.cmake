# The layout is that of the build folder, whatever the system's habit: src/core/modules.cpp finds
# lib/weft and share/weft from the program's or the library's own place.
include(CMakePackageConfigHelpers)

if(SKBUILD)  # A wheel's modules look for CUDA's libraries in NVIDIA's wheels, beside its folder.
  foreach(module weft-cuda weft-nccl)
    if(TARGET ${module})
      set(nvidia $ORIGIN/../../../nvidia)
      set_target_properties(${module} PROPERTIES BUILD_WITH_INSTALL_RPATH ON
        INSTALL_RPATH "${nvidia}/cu13/lib;${nvidia}/cudnn/lib;${nvidia}/nccl/lib")
    endif()
  endforeach()
endif()

install(TARGETS weft RUNTIME DESTINATION bin)
install(PROGRAMS src/deploy/weft-mpi-pod DESTINATION bin)
install(TARGETS libweft EXPORT weft LIBRARY DESTINATION lib)
install(DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/ DESTINATION lib/weft OPTIONAL FILES_MATCHING PATTERN *.so)
install(DIRECTORY include share DESTINATION .)
install(FILES share/zsh/site-functions/_weft DESTINATION share/zsh/vendor-completions)  # Debian's.
install(DIRECTORY docs examples DESTINATION share/doc/weft)
install(FILES README.md CHANGELOG.md LICENSE DESTINATION share/doc/weft)

install(EXPORT weft NAMESPACE weft:: FILE weft-config.cmake DESTINATION lib/cmake/weft)
write_basic_package_version_file(weft-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/weft-config-version.cmake DESTINATION lib/cmake/weft)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR DEB TGZ)
  set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR}/packages)
  set(CPACK_PACKAGE_FILE_NAME weft-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
  set(CPACK_PACKAGE_CONTACT "The weft project")
  set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Trains and post-trains language models")
  set(CPACK_PACKAGE_DESCRIPTION "One native program for a laptop, a GPU or a cluster, and its C++ library.")
  set(CPACK_STRIP_FILES ON)
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_SECTION science)
  set(CPACK_DEBIAN_PACKAGE_RECOMMENDS ca-certificates)
  set(CPACK_DEBIAN_PACKAGE_SUGGESTS "openmpi-bin, libfabric1")
  set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${PROJECT_SOURCE_DIR}/cmake/debian/triggers)
  set(CPACK_WEFT_BUILD ${PROJECT_BINARY_DIR})
  set(CPACK_PROJECT_CONFIG_FILE ${PROJECT_SOURCE_DIR}/cmake/debian/Depends.cmake)
  include(CPack)
endif()
