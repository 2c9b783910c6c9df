weft_test(backends weft_backends)
