weft_test(parallel weft_weights)
