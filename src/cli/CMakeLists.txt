find_package(CLI11 REQUIRED)
pkg_check_modules(LIBEDIT REQUIRED IMPORTED_TARGET libedit)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX /main.cpp$)
add_library(weft_cli STATIC ${sources})
target_link_libraries(weft_cli PUBLIC weft_api weft_backends weft_deploy weft_fabric weft_importing weft_report
  weft_serve weft_session weft_trace CLI11::CLI11 PRIVATE PkgConfig::LIBEDIT)
set_source_files_properties(command_line.cpp PROPERTIES COMPILE_DEFINITIONS WEFT_VERSION="${PROJECT_VERSION}")

add_executable(weft main.cpp)
target_link_libraries(weft PRIVATE weft_cli)
