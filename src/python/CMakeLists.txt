# The extension of the Python package in python/weft. It lies in lib, as libweft does, so that it
# finds the modules and the presets in the same way.
if(NOT WEFT_PYTHON)
  return()
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native NB_SUPPRESS_WARNINGS module.cpp)
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD OFF)
target_compile_options(nanobind-static PRIVATE -w)
target_link_libraries(_native PRIVATE weft_session weft_backends)
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
target_compile_definitions(_native PRIVATE WEFT_VERSION="${PROJECT_VERSION}")
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
install(TARGETS _native LIBRARY DESTINATION lib)

# The package as it is installed, for PYTHONPATH.
set(package ${PROJECT_BINARY_DIR}/python/weft)
file(MAKE_DIRECTORY ${package})
file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/weft/*.py)
foreach(path ${sources} ${PROJECT_BINARY_DIR}/bin ${PROJECT_BINARY_DIR}/lib)
  get_filename_component(name ${path} NAME)
  file(CREATE_LINK ${path} ${package}/${name} SYMBOLIC)
endforeach()
