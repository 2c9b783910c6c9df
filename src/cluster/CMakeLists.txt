# Machines and their collectives stand apart from the engine, so that the tuner plugin stays small.
set(machine collectives.cpp flexflow.cpp key_file.cpp machine.cpp machine_file.cpp routes.cpp)
add_library(weft_machine STATIC ${machine})
target_link_libraries(weft_machine PUBLIC weft_core PRIVATE weft_formats)

file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/share/weft ${PROJECT_BINARY_DIR}/share/weft SYMBOLIC)
