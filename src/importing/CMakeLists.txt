find_package(yaml-cpp REQUIRED)

weft_library(importing USES weft_core PRIVATE yaml-cpp)
