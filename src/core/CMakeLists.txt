find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

weft_library(core USES fmt::fmt nlohmann_json::nlohmann_json PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
target_include_directories(weft_core PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
