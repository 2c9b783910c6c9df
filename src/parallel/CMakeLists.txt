weft_library(parallel USES weft_comm)
