weft_test(trace weft_trace weft_train weft_backends)
