weft_test(scoring weft_scoring)
