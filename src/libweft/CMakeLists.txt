# libweft.so: the API of include/weft, with all else hidden inside it.
add_library(libweft SHARED fine_tune.cpp)
# The whole of the API's archive goes in, though nothing here calls it.
target_link_libraries(libweft PRIVATE -Wl,--whole-archive $<TARGET_FILE:weft_api> -Wl,--no-whole-archive weft_session weft_backends)
target_link_options(libweft PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_compile_features(libweft PUBLIC cxx_std_20)
target_include_directories(libweft PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
set_target_properties(libweft PROPERTIES
  OUTPUT_NAME weft EXPORT_NAME weft LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
add_library(weft::weft ALIAS libweft)
add_dependencies(weft libweft)  # So that whatever builds the program can be installed.
