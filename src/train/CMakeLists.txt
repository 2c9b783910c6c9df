weft_library(train USES weft_model weft_data PRIVATE weft_dry)
