# Trims llama-cpp-python's build to what the tests compare with. The result is an oracle for
# values, and too slow to serve as a peer in benchmarks. CMake includes this after each project().

set(LLAMA_BUILD_COMMON OFF)
set(LLAVA_BUILD OFF)
set(GGML_NATIVE OFF) # the built wheel is cached, perhaps for another processor

# The arithmetic is all in ggml. The rest, which is most of the code, only builds graphs.
if(PROJECT_NAME STREQUAL "ggml")
  set(CMAKE_C_FLAGS_RELEASE "-O2 -DNDEBUG")
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")
else()
  set(CMAKE_CXX_FLAGS_RELEASE "-O0 -DNDEBUG")
endif()
