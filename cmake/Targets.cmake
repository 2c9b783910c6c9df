# weft_library(NAME [USES targets...] [PRIVATE targets...] [FOLDERS subfolders...]): the .cpp files
# of this folder and those subfolders, as weft_NAME. USES are the libraries that its headers need.
function(weft_library name)
  cmake_parse_arguments(arg "" "" "USES;PRIVATE;FOLDERS" ${ARGN})
  list(TRANSFORM arg_FOLDERS APPEND /*.cpp)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp ${arg_FOLDERS})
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

# weft_registry(NAME FOLDER): adds FOLDER's .cpp files to weft_NAME, and lists them in FOLDER.inc,
# as a line WEFT_ENTRY(stem) for each. So a new file there needs no mention anywhere else.
function(weft_registry name folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  list(TRANSFORM sources REPLACE ".*/(.+)\\.cpp" "WEFT_ENTRY(\\1)" OUTPUT_VARIABLE entries)
  list(JOIN entries "\n" lines)
  file(CONFIGURE OUTPUT ${folder}.inc CONTENT "${lines}\n")
  target_sources(weft_${name} PRIVATE ${sources})
  target_include_directories(weft_${name} PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
endfunction()
