# A folder uses only those above it.
add_subdirectory(core)
add_subdirectory(ops)
add_subdirectory(backends)
add_subdirectory(comm)
add_subdirectory(formats)
add_subdirectory(text)
add_subdirectory(data)

add_subdirectory(parallel)
add_subdirectory(model)
add_subdirectory(cli)
