# The kernels' tests alone, for scripts/test-neon to cross-compile. They link no library of the
# target's: fmt is used as headers, and GoogleTest is built from the sources in its Debian package.
cmake_minimum_required(VERSION 3.22)
project(godwit_neon LANGUAGES CXX)

get_filename_component(PROJECT_SOURCE_DIR ../../.. ABSOLUTE)
set(src ${PROJECT_SOURCE_DIR}/src)
include(${PROJECT_SOURCE_DIR}/cmake/Toolchain.cmake)
add_compile_definitions(FMT_HEADER_ONLY)
add_compile_options(-Wno-psabi)
add_link_options(-static)

add_subdirectory(/usr/src/googletest googletest EXCLUDE_FROM_ALL)

godwit_library(core ${src}/core/error.cpp ${src}/core/thread_pool.cpp)
godwit_library(formats ${src}/formats/random_weights.cpp ${src}/formats/stored_matrix.cpp
  ${src}/formats/qjl.cpp ${src}/formats/turboquant.cpp)
target_link_libraries(godwit_formats PUBLIC godwit_core)
target_compile_options(godwit_formats PRIVATE -ffp-contract=off)
add_subdirectory(${src}/ops ops)
add_subdirectory(${src}/backends backends)
add_subdirectory(${src}/library library)

add_compile_options(-O0)
add_custom_target(unit_tests)
add_subdirectory(.. suite)
add_subdirectory(../../library library_tests)
