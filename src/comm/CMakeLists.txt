weft_library(comm USES weft_ops)
