weft_test(parallel weft_parallel)
