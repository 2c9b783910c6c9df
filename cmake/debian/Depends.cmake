# Read by cpack. The .deb depends on what the program and the library link to. CPack's own search
# would add the modules' libraries, which a machine needs only for the modules that it uses.
if(CPACK_GENERATOR STREQUAL DEB)
  set(scratch ${CPACK_WEFT_BUILD}/shlibdeps)
  file(WRITE ${scratch}/debian/control "")
  execute_process(COMMAND dpkg-shlibdeps -O ../bin/weft ../lib/libweft.so
    WORKING_DIRECTORY ${scratch} OUTPUT_VARIABLE line ERROR_QUIET COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX REPLACE "^shlibs:Depends=|\n" "" CPACK_DEBIAN_PACKAGE_DEPENDS "${line}")
endif()
