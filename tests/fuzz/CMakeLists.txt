file(GLOB targets CONFIGURE_DEPENDS targets/*.cpp)
add_library(fuzz_targets STATIC ${targets})
target_include_directories(fuzz_targets PUBLIC ..)
target_link_libraries(fuzz_targets PUBLIC weft_core PRIVATE weft_comm weft_data weft_grammar weft_pretrained
  weft_serve)

weft_test(fuzz fuzz_targets)
target_compile_definitions(test_fuzz PRIVATE WEFT_CORPUS="${CMAKE_CURRENT_SOURCE_DIR}/corpus")

# Each targets/NAME.cpp is also the libFuzzer program fuzz_NAME.
if(WEFT_FUZZ)
  foreach(target ${targets})
    get_filename_component(name ${target} NAME_WE)
    add_executable(fuzz_${name} libfuzzer/entry.cpp)
    target_compile_definitions(fuzz_${name} PRIVATE WEFT_FUZZ_TARGET=${name})
    target_link_libraries(fuzz_${name} PRIVATE fuzz_targets)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  endforeach()
endif()
