# Turns CUDA on if GODWIT_CUDA asks for it and a new enough nvcc is there.

if(NOT GODWIT_CUDA)
  return()
endif()

find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(CMAKE_CUDA_COMPILER)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_banner)
  string(REGEX MATCH "release ([0-9.]+)" nvcc_banner "${nvcc_banner}")
endif()
if(NOT CMAKE_CUDA_COMPILER OR CMAKE_MATCH_1 VERSION_LESS 12.3)
  message(STATUS "No nvcc 12.3 or later: building without the CUDA back end")
  unset(CMAKE_CUDA_COMPILER CACHE)
  set(GODWIT_CUDA OFF)
  return()
endif()

# Ampere and Ada run the sm_80 code; GPUs after Hopper compile the PTX when they first load it.
set(GODWIT_CUDA_TARGETS
  "-gencode=arch=compute_80,code=sm_80"
  "-gencode=arch=compute_90a,code=sm_90a"
  "-gencode=arch=compute_90,code=compute_90"
  CACHE STRING "nvcc's flags for the GPUs to build for")
set(CMAKE_CUDA_ARCHITECTURES 80)  # for CMake's own test of the compiler
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)

# CMake learnt nvcc's flag for C++20 only in 3.25.2.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
