find_library(CUDNN_LIBRARY cudnn HINTS ${CUDAToolkit_LIBRARY_DIR})
find_path(CUDNN_INCLUDE_DIR cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h HINTS ${cudnn_frontend_wheel}/include)

file(GLOB sources CONFIGURE_DEPENDS *.cpp *.cu recurrent/*.cu thin/*.cu)
if(CUDNN_LIBRARY AND CUDNN_INCLUDE_DIR AND CUDNN_FRONTEND_INCLUDE_DIR)
  set(cudnn ${CUDNN_LIBRARY} CUDA::nvrtc)
  set(cudnn_headers ${CUDNN_INCLUDE_DIR} ${CUDNN_FRONTEND_INCLUDE_DIR})
  # The front end is a large header, and only builds descriptions.
  set_source_files_properties(fused_attention.cpp PROPERTIES COMPILE_OPTIONS -O0
                              COMPILE_DEFINITIONS "WEFT_CUDNN;CUDNN_FRONTEND_SKIP_JSON_LIB")
else()
  message(WARNING "cuDNN or its front-end headers are missing, so attention on CUDA will be slow.")
endif()

add_library(weft-cuda MODULE ${sources})
target_include_directories(weft-cuda SYSTEM PRIVATE ${cudnn_headers})
target_link_libraries(weft-cuda PRIVATE weft_ops CUDA::cublas CUDA::cublasLt CUDA::cudart_static ${cudnn})
target_link_options(weft-cuda PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
set(flags --extended-lambda --expt-relaxed-constexpr -Xcompiler=-Wall)
if(WEFT_WERROR)
  list(APPEND flags -Werror=all-warnings)
endif()

# Ada would otherwise run Ampere's code, which converts to fp8 in software.
set_source_files_properties(quantize.cu PROPERTIES COMPILE_OPTIONS -gencode=arch=compute_89,code=sm_89)

# Hopper's own instructions need a target of their own, which no other GPU can run.
file(GLOB hopper_sources CONFIGURE_DEPENDS hopper/*.cu)
add_library(weft_hopper OBJECT ${hopper_sources})
target_link_libraries(weft_hopper PRIVATE weft_ops)
target_compile_options(weft_hopper PRIVATE ${flags} -gencode=arch=compute_90a,code=sm_90a)
set_target_properties(weft_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
target_link_libraries(weft-cuda PRIVATE weft_hopper)

target_compile_options(weft-cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
set_target_properties(weft-cuda weft_hopper PROPERTIES CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden)
