# The CUDA modules are built when nvcc is there, unless WEFT_CUDA is turned off.
find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
set(usable_nvcc OFF)
if(CMAKE_CUDA_COMPILER)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_banner)
  if(nvcc_banner MATCHES "release ([0-9]+\\.[0-9]+)" AND CMAKE_MATCH_1 VERSION_LESS 12.1)
    message(WARNING "${CMAKE_CUDA_COMPILER} is from CUDA ${CMAKE_MATCH_1}, and weft needs 12.1 or later, so it is "
                    "built without CUDA. To use a newer one, set CUDA_HOME and delete the build folder.")
  else()
    set(usable_nvcc ON)
  endif()
endif()
include(CMakeDependentOption)
cmake_dependent_option(WEFT_CUDA "Build the CUDA modules" ON "usable_nvcc;NOT WEFT_SANITIZE" OFF)

if(WEFT_CUDA)
  # Machine code for Ampere and Hopper, and PTX that later GPUs compile when they first see it.
  # CMake's own variable CUDAARCHS chooses others.
  if(NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "The GPUs to compile for")
  endif()
  enable_language(CUDA)
  if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)  # CMake before 3.25.2 doesn't know that nvcc has it.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
  set(CMAKE_CUDA_STANDARD 20)
  find_package(CUDAToolkit REQUIRED)
endif()
