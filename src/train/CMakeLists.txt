weft_library(train USES weft_pretrained weft_data PRIVATE weft_dry)
weft_registry(train objectives)
