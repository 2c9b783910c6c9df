add_subdirectory(reference)
add_subdirectory(dry)
add_subdirectory(cpu)
add_subdirectory(sycl)
add_subdirectory(trace)

weft_library(backends USES weft_ops weft_dry PRIVATE weft_reference weft_cpu)

if(WEFT_CUDA)
  add_subdirectory(cuda)
  add_dependencies(weft_backends weft-cuda)
endif()
