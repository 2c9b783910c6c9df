weft_library(scoring USES weft_data)
