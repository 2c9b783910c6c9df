find_package(yaml-cpp REQUIRED)

weft_library(data USES weft_formats weft_text PRIVATE yaml-cpp)
