weft_test(api weft_api)
