find_package(GTest REQUIRED)
include(GoogleTest)

add_library(weft_test_support INTERFACE)
target_include_directories(weft_test_support INTERFACE .)
target_compile_definitions(weft_test_support INTERFACE WEFT_TINY_MODEL="${PROJECT_SOURCE_DIR}/examples/tiny-model")
target_link_libraries(weft_test_support INTERFACE weft_core GTest::gtest_main)

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite ${suites})
  get_filename_component(folder ${suite} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
