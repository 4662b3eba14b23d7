godwit_library(cpu cpu_backend.cpp host_backend.cpp)
target_link_libraries(godwit_cpu PUBLIC godwit_ops PRIVATE godwit_reference)
