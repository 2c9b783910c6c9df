# weft_library(NAME [USES targets...] [PRIVATE targets...]): the .cpp files of this folder, as
# weft_NAME. USES are the libraries that its headers need.
function(weft_library name)
  cmake_parse_arguments(arg "" "" "USES;PRIVATE" ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  add_library(weft_${name} STATIC ${sources})
  target_link_libraries(weft_${name} PUBLIC ${arg_USES} PRIVATE ${arg_PRIVATE})
endfunction()

# weft_test(NAME targets...): the .cpp files of this folder, as one GoogleTest program.
function(weft_test name)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  add_executable(test_${name} ${sources})
  target_link_libraries(test_${name} PRIVATE ${ARGN} weft_test_support)
  set_target_properties(test_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  gtest_discover_tests(test_${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)
endfunction()
