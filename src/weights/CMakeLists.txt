weft_library(weights USES weft_parallel)
