weft_library(api USES weft_ops PRIVATE weft_backends)
add_library(weft::gemm ALIAS weft_api)
target_compile_features(weft_api PUBLIC cxx_std_20)
