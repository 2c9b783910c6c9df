weft_test(infer weft_infer weft_train weft_backends weft_trace)
