pkg_check_modules(HTTPLIB REQUIRED IMPORTED_TARGET cpp-httplib>=0.11)
pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)

weft_library(serve USES weft_session PRIVATE PkgConfig::CRYPTO PkgConfig::HTTPLIB)
