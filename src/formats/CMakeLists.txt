find_package(CURL REQUIRED)
find_package(ZLIB REQUIRED)
pkg_check_modules(CODECS REQUIRED IMPORTED_TARGET libxxhash libzstd snappy)

weft_library(formats USES weft_core PRIVATE CURL::libcurl ZLIB::ZLIB PkgConfig::CODECS)
# The tuner plugin links this alone, and must not be given curl and the rest with it.
set_source_files_properties(input.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
