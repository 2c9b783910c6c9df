add_subdirectory(reference)
add_subdirectory(dry)
add_subdirectory(cpu)
add_subdirectory(sycl)
add_subdirectory(trace)

weft_library(backends USES weft_ops weft_dry PRIVATE weft_reference weft_cpu)

if(WEFT_CUDA)
  add_subdirectory(cuda)
  target_link_libraries(weft-cuda PRIVATE CUDA::cublas)  # For gemm_batch.
  add_dependencies(weft_backends weft-cuda)
endif()
if(TARGET weft-sycl)
  add_dependencies(weft_backends weft-sycl)
endif()
