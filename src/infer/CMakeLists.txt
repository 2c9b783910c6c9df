weft_library(infer USES weft_model weft_text PRIVATE weft_dry)
