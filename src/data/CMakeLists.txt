weft_library(data USES weft_formats weft_text)
