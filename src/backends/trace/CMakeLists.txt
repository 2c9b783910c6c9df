weft_library(trace USES weft_ops PRIVATE weft_formats)
