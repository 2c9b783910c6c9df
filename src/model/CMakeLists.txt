weft_library(model USES weft_weights FOLDERS tape layers)
weft_registry(model families)
