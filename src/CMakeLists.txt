# A folder uses only those above it.
add_subdirectory(core)

add_subdirectory(cli)
