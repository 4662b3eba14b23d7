if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/cpu/CMakeLists.txt)
add_subdirectory(cpu)
endif()

godwit_library(backends devices.cpp)
target_link_libraries(godwit_backends PUBLIC godwit_ops godwit_cpu)
