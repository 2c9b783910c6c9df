weft_library(model USES weft_parallel weft_formats PRIVATE weft_text)
