weft_test(text weft_text)
