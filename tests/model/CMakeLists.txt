weft_test(model weft_train weft_backends)
