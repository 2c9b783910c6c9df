weft_library(api USES weft_ops PRIVATE weft_backends)
