weft_library(grammar USES weft_text)
