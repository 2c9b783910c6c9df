weft_library(reference USES weft_ops)
