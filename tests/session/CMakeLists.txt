weft_test(session weft_session weft_backends)
