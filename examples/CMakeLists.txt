# A project of its own, which uses an installed weft, or builds one from -DWEFT_GIT=URL.
cmake_minimum_required(VERSION 3.22)
project(weft_examples LANGUAGES CXX)

if(WEFT_GIT)
  include(FetchContent)
  FetchContent_Declare(weft GIT_REPOSITORY ${WEFT_GIT} GIT_TAG origin/HEAD)
  FetchContent_MakeAvailable(weft)
else()
  find_package(weft REQUIRED)
endif()

foreach(name gemm fine_tune)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE weft::weft)
endforeach()
