if(NOT WEFT_FUZZ)
  return()
endif()

# Each NAME.cpp is the libFuzzer program fuzz_NAME.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source ${sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(fuzz_${name} ${source})
  target_link_libraries(fuzz_${name} PRIVATE $<TARGET_NAME_IF_EXISTS:weft_data> weft_text weft_formats)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
endforeach()
