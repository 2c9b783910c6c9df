weft_test(grammar weft_grammar)
