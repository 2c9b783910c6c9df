find_package(tomlplusplus REQUIRED)
find_package(yaml-cpp REQUIRED)

weft_library(session USES weft_cluster weft_grammar weft_infer weft_scoring weft_text
  PRIVATE weft_backends weft_trace tomlplusplus::tomlplusplus yaml-cpp)
