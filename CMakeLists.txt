cmake_minimum_required(VERSION 3.22)
project(weft VERSION 0.1.0 LANGUAGES CXX)

option(WEFT_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(WEFT_WERROR "Treat warnings as errors" OFF)
option(WEFT_FUZZ "Build the libFuzzer targets in tests/fuzz; needs clang" OFF)
set(WEFT_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

include(cmake/Settings.cmake)
include(cmake/Cuda.cmake)
include(cmake/Targets.cmake)

add_subdirectory(src)
include(cmake/Install.cmake)
if(WEFT_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
