weft_library(pretrained USES weft_model weft_formats PRIVATE weft_text FOLDERS gguf gguf/families quantized)
