find_package(CLI11 REQUIRED)
find_package(tomlplusplus REQUIRED)
find_package(yaml-cpp REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp ../session/*.cpp)
list(FILTER sources EXCLUDE REGEX /main.cpp$)
add_library(weft_cli STATIC ${sources})
target_link_libraries(weft_cli PUBLIC weft_api weft_backends weft_cluster weft_deploy weft_fabric
  weft_infer weft_report weft_text weft_trace CLI11::CLI11 tomlplusplus::tomlplusplus yaml-cpp)
set_source_files_properties(command_line.cpp PROPERTIES COMPILE_DEFINITIONS WEFT_VERSION="${PROJECT_VERSION}")

add_executable(weft main.cpp)
target_link_libraries(weft PRIVATE weft_cli)
