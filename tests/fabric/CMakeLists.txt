if(NOT TARGET nccl-net-weft)
  return()
endif()

# Under this name it also answers when the plugin asks for CUDA's driver.
add_library(stand-in MODULE stand_in/stand_in.cpp)
target_include_directories(stand-in PRIVATE . ${PROJECT_SOURCE_DIR}/src ${LIBFABRIC_INCLUDE_DIRS})
target_link_options(stand-in PRIVATE LINKER:-soname,libcuda.so.1)
set_target_properties(stand-in PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

weft_test(fabric weft_fabric weft_discovery weft_machine)
add_dependencies(test_fabric nccl-tuner-weft)

# One unit that needs nothing else of weft, so the build for ThreadSanitizer is small.
file(GLOB sources CONFIGURE_DEPENDS net/*.cpp)
add_executable(test_net ${sources})
target_include_directories(test_net PRIVATE .)
target_link_libraries(test_net PRIVATE weft_discovery GTest::gtest_main)
add_dependencies(test_net stand-in nccl-net-weft)
set_target_properties(test_net PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
# Optimizing them takes far longer than it saves.
foreach(target stand-in test_fabric test_net)
  target_compile_options(${target} PRIVATE -O0)
endforeach()
gtest_discover_tests(test_net DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)
