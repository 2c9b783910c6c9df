if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/weft)

find_program(CCACHE ccache)
if(CCACHE)
  # Relative paths let several checkouts share one cache.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1 ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

# Arguments are structs with optional fields, so leaving one out is no mistake.
set(warnings -Wall -Wextra -Wshadow -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  list(APPEND warnings -Wno-restrict)  # GCC 12 reports its own std::string (GCC bug 105329).
endif()
if(CMAKE_UNITY_BUILD AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  list(APPEND warnings -Wno-subobject-linkage)  # It takes the included sources for headers.
endif()
if(WEFT_WERROR)
  list(APPEND warnings -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")

if(WEFT_FUZZ)
  set(WEFT_SANITIZE fuzzer-no-link,address,undefined)
endif()
if(WEFT_SANITIZE)
  # Optimising instrumented code takes longer than the tests gain, but for the kernels.
  set(CMAKE_CXX_FLAGS_RELEASE "-O0 -g1")
  add_compile_options($<$<OR:$<BOOL:${WEFT_FUZZ}>,$<IN_LIST:$<TARGET_PROPERTY:NAME>,weft_reference$<SEMICOLON>weft_cpu>>:-O1>)
  add_compile_options(-fsanitize=${WEFT_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${WEFT_SANITIZE})
  find_program(MOLD mold)
  if(MOLD)  # Instrumented objects are twenty times as large, and slow to link.
    add_link_options(-fuse-ld=mold)
  endif()
endif()

find_package(PkgConfig REQUIRED)

# Where ./run installs what has no system package.
set(tools $ENV{HOME}/.cache/weft)
if(DEFINED ENV{WEFT_TOOLS})
  set(tools $ENV{WEFT_TOOLS})
elseif(DEFINED ENV{XDG_CACHE_HOME})
  set(tools $ENV{XDG_CACHE_HOME}/weft)
endif()
set(arrow_wheel ${tools}/arrow)
set(cudnn_frontend_wheel ${tools}/cudnn-frontend)
if(SKBUILD)  # pip has installed both for the build.
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import pyarrow; print(pyarrow.__path__[0], end='')"
    OUTPUT_VARIABLE pyarrow COMMAND_ERROR_IS_FATAL ANY)
  cmake_path(GET pyarrow PARENT_PATH arrow_wheel)
  set(cudnn_frontend_wheel ${arrow_wheel})
  # Each build has new folders.
  unset(WEFT_PYARROW CACHE)
  unset(CUDNN_FRONTEND_INCLUDE_DIR CACHE)
endif()
