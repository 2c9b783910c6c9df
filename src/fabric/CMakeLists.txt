weft_library(fabric USES weft_core)

# What is loaded into other programs brings its own fmt, and needs only the C++ run time.
add_library(weft_standalone INTERFACE)
target_include_directories(weft_standalone INTERFACE ${PROJECT_SOURCE_DIR}/src)
find_package(fmt REQUIRED)
target_link_libraries(weft_standalone INTERFACE fmt::fmt-header-only ${CMAKE_DL_LIBS})

# weft_standalone(TARGET KIND FOLDER libraries...): one unit, so that fmt is compiled once.
function(weft_standalone target kind folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_library(${target} ${kind} ${sources})
  target_link_libraries(${target} PUBLIC weft_standalone ${ARGN})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 CXX_VISIBILITY_PRESET hidden)
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endfunction()

# weft_nccl_plugin(KIND FOLDER libraries...): libnccl-KIND-weft.so. It exports only its entries, and
# stays loaded, since its threads and libfabric's may outlive NCCL's interest.
function(weft_nccl_plugin kind folder)
  set(target nccl-${kind}-weft)
  weft_standalone(${target} MODULE ${folder} ${ARGN})
  target_link_options(${target} PRIVATE LINKER:-z,nodelete LINKER:--version-script=${CMAKE_CURRENT_FUNCTION_LIST_DIR}/plugin.map)
  add_dependencies(weft_fabric ${target})
endfunction()

# Only its headers: the library is loaded at run time.
pkg_check_modules(LIBFABRIC libfabric>=1.17)
if(NOT LIBFABRIC_FOUND)
  return()
endif()

weft_standalone(weft_discovery STATIC discovery)
target_include_directories(weft_discovery SYSTEM PUBLIC ${LIBFABRIC_INCLUDE_DIRS})
weft_standalone(weft-fabric MODULE module weft_discovery)
add_dependencies(weft_fabric weft-fabric)
weft_nccl_plugin(net net weft_discovery)
