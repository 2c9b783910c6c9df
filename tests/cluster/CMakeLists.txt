weft_test(cluster weft_cluster)
target_compile_definitions(test_cluster PRIVATE WEFT_FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
