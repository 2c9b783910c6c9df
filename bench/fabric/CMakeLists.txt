# Built on request: cmake --build build --target bench_fabric
add_executable(bench_fabric EXCLUDE_FROM_ALL bench_fabric.cpp)
target_include_directories(bench_fabric PRIVATE ${PROJECT_SOURCE_DIR}/tests/fabric)
target_link_libraries(bench_fabric PRIVATE weft_discovery)
add_dependencies(bench_fabric nccl-net-weft)
