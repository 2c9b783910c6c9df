weft_library(dry USES weft_ops)
