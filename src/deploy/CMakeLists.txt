weft_library(deploy USES weft_core PRIVATE weft_formats weft_text)
configure_file(weft-mpi-pod ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/weft-mpi-pod COPYONLY)
