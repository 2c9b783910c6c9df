# libweft-arrow.so. pyarrow's wheel has Arrow's headers and libraries, and ./run build installs it.
set(WEFT_PYARROW ${arrow_wheel}/pyarrow CACHE PATH "The folder of the pyarrow package")
file(GLOB libraries ${WEFT_PYARROW}/libarrow.so.* ${WEFT_PYARROW}/libparquet.so.*)
if(NOT libraries)
  message(WARNING "There is no pyarrow in ${WEFT_PYARROW}, so this build will not read Parquet or "
    "Arrow files. Run ./run build, or set WEFT_PYARROW.")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(weft-arrow MODULE ${sources})
target_include_directories(weft-arrow SYSTEM PRIVATE ${WEFT_PYARROW}/include)
target_link_libraries(weft-arrow PRIVATE weft_core ${libraries})
target_link_options(weft-arrow PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(weft-arrow PROPERTIES
  CXX_VISIBILITY_PRESET hidden BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN)
add_dependencies(weft_formats weft-arrow)

# The two libraries lie beside the module, in the build folder and wherever it is installed.
file(COPY ${libraries} DESTINATION ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
install(FILES ${libraries} DESTINATION lib/weft)
file(GLOB licences ${WEFT_PYARROW}-*.dist-info/licenses/*)
install(FILES ${licences} DESTINATION share/doc/weft/arrow)
