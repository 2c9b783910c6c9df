weft_library(ops USES weft_core)
