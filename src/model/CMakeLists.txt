weft_library(model USES weft_weights)
