weft_test(data weft_data)
