weft_library(ops USES weft_core weft_kernels)
