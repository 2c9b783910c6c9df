weft_library(infer USES weft_model PRIVATE weft_dry)
