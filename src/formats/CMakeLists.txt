find_package(CURL REQUIRED)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)

weft_library(formats USES weft_core PRIVATE CURL::libcurl PkgConfig::XXHASH)
