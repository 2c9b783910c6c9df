# oneDNN's own CMake package asks for OpenCL's headers, which the CPU engine doesn't need.
find_library(DNNL_LIBRARY dnnl REQUIRED)
find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.h REQUIRED)
pkg_check_modules(highway REQUIRED IMPORTED_TARGET libhwy)

weft_library(cpu USES weft_ops PRIVATE ${DNNL_LIBRARY} PkgConfig::highway)
target_include_directories(weft_cpu SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
# Each vector unit is one more pass over three files, so those that add nothing here are left out.
target_compile_definitions(weft_cpu PRIVATE "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")
target_compile_options(weft_cpu PRIVATE -fno-math-errno -fopenmp-simd)
set_source_files_properties(streaming.cpp unpacking.cpp vectors.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# A nested scale is then rounded twice, as it is in an export.
set_source_files_properties(unpacking.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
