pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)

weft_library(text USES weft_formats PRIVATE PkgConfig::PCRE2 PkgConfig::UTF8PROC)
file(GLOB jinja_sources CONFIGURE_DEPENDS jinja/*.cpp)
target_sources(weft_text PRIVATE ${jinja_sources})
