add_executable(native_benchmark EXCLUDE_FROM_ALL native.cc)
target_link_libraries(native_benchmark PRIVATE roundel Boost::headers MPI::MPI_CXX)
add_dependencies(native_benchmark roundel_mpi)

add_executable(scale_benchmark EXCLUDE_FROM_ALL scale.cc ../test/controller/steady_job.cc)
target_link_libraries(scale_benchmark PRIVATE roundel_controller)

foreach(name bootstrap link)
  add_executable(${name}_benchmark EXCLUDE_FROM_ALL ${name}.cc)
  target_link_libraries(${name}_benchmark PRIVATE roundel_net)
endforeach()

add_custom_target(benchmark_programs
  DEPENDS native_benchmark scale_benchmark bootstrap_benchmark link_benchmark)
