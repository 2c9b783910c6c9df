# Each NAME.cpp is the libFuzzer program fuzz_NAME.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
if(NOT WEFT_FUZZ)
  add_library(fuzz_sources OBJECT EXCLUDE_FROM_ALL ${sources})  # So that clang-tidy sees them.
  set_target_properties(fuzz_sources PROPERTIES UNITY_BUILD OFF)
  target_link_libraries(fuzz_sources PRIVATE weft_data weft_text weft_formats)
  return()
endif()

foreach(source ${sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(fuzz_${name} ${source})
  target_link_libraries(fuzz_${name} PRIVATE $<TARGET_NAME_IF_EXISTS:weft_data> weft_text weft_formats)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
endforeach()
