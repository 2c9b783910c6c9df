weft_test(formats weft_formats)
add_subdirectory(fetch)
