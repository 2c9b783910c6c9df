# The module is built by icpx, whatever compiles the rest, and left out when there is none.
option(WEFT_SYCL "Build the SYCL back end if icpx is found" ON)
option(WEFT_ONEMKL "Use oneMKL in the SYCL back end if it is found" ON)
find_program(ICPX icpx PATHS ${tools}/sycl/bin)
if(NOT WEFT_SYCL OR NOT ICPX OR WEFT_SANITIZE)
  return()
endif()
get_filename_component(prefix ${ICPX}/../.. ABSOLUTE)
find_package(fmt REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

# The standard library must be the program's own. Kernels are compiled for the device one at a time,
# when first used, so one that needs fp64 doesn't stop the others on a device without it.
set(flags -fsycl -fsycl-device-code-split=per_kernel --gcc-toolchain=/usr -O2 -fp-model=precise -fPIC)
set(compile_flags -std=c++20 -fno-sycl-id-queries-fit-in-int -fvisibility=hidden ${warnings} -Wno-unknown-warning-option
    "-DWEFT_OPENCL_DRIVERS=\"${prefix}/etc/OpenCL/vendors\""
    -I${PROJECT_SOURCE_DIR}/src "-idirafter$<JOIN:$<TARGET_PROPERTY:fmt::fmt,INTERFACE_INCLUDE_DIRECTORIES>,$<SEMICOLON>-idirafter>")
set(libraries $<TARGET_FILE:weft_ops> $<TARGET_FILE:weft_core> $<TARGET_FILE:fmt::fmt>
    ${OpenMP_CXX_LIBRARIES} -Wl,--disable-new-dtags,-rpath,${prefix}/lib)

find_path(ONEMKL_PREFIX include/oneapi/mkl/blas.hpp HINTS ${prefix} ENV MKLROOT)
if(WEFT_ONEMKL AND ONEMKL_PREFIX)
  list(APPEND compile_flags -DWEFT_ONEMKL -DMKL_ILP64 -isystem${ONEMKL_PREFIX}/include)
  foreach(name sycl_blas intel_ilp64 tbb_thread core)
    file(GLOB versions ${ONEMKL_PREFIX}/lib/libmkl_${name}.so*)
    list(GET versions 0 library)
    list(APPEND libraries ${library})
  endforeach()
  list(APPEND libraries -Wl,-rpath,${ONEMKL_PREFIX}/lib)
endif()

# One translation unit, because SYCL's headers take longer to compile than all the kernels.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(TRANSFORM sources REPLACE ".+" "#include \"\\0\"\n" OUTPUT_VARIABLE includes)
string(JOIN "" includes ${includes})
file(CONFIGURE OUTPUT all.cpp CONTENT "${includes}")

set(module ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libweft-sycl.so)
file(GLOB headers CONFIGURE_DEPENDS *.h ${PROJECT_SOURCE_DIR}/src/core/*.h ${PROJECT_SOURCE_DIR}/src/kernels/*.h
     ${PROJECT_SOURCE_DIR}/src/ops/*.h)
add_custom_command(OUTPUT all.o
  COMMAND ${ICPX} ${flags} "${compile_flags}" -c all.cpp -o all.o
  DEPENDS ${sources} ${headers} ${CMAKE_CURRENT_BINARY_DIR}/all.cpp
  COMMENT "Compiling the SYCL back end" COMMAND_EXPAND_LISTS VERBATIM)
add_custom_command(OUTPUT ${module}
  COMMAND ${CMAKE_COMMAND} -E make_directory ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}
  COMMAND ${ICPX} ${flags} -shared all.o ${libraries} -o ${module}
  DEPENDS all.o weft_ops weft_core
  COMMENT "Linking libweft-sycl.so" VERBATIM)
add_custom_target(weft-sycl ALL DEPENDS ${module})
