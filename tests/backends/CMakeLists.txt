add_executable(backends_test
  attention_test.cpp
  codec_test.cpp
  linear_test.cpp
  memory_test.cpp
  observations.cpp
  recurrent_test.cpp
  residual_test.cpp
  rig.cpp
  sample_test.cpp
  suite.cpp)
add_dependencies(unit_tests backends_test)
# These two fill and compare large arrays.
set_source_files_properties(observations.cpp rig.cpp PROPERTIES COMPILE_OPTIONS -O1)
target_include_directories(backends_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(backends_test PRIVATE godwit_backends godwit_reference GTest::gmock GTest::gtest_main)
set_target_properties(backends_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

if(GODWIT_VULKAN)
  target_sources(backends_test PRIVATE vulkan_test.cpp)
endif()
add_test(NAME VulkanRuntime COMMAND backends_test --gtest_brief=1 --gtest_filter=VulkanRuntime.*)
set_tests_properties(VulkanRuntime PROPERTIES
  LABELS unit SKIP_REGULAR_EXPRESSION "unusable: |0 tests from 0")

# One process per back end rather than per test, so that each reference is computed once.
foreach(target cpu_portable cpu_avx2 cpu_avx512 cpu_neon cuda cuda_portable vulkan vulkan_portable)
  add_test(NAME Ops.${target} COMMAND backends_test --gtest_brief=1 --gtest_filter=*/${target}_f*)
  set_tests_properties(Ops.${target} PROPERTIES LABELS unit SKIP_REGULAR_EXPRESSION "unusable: ")
endforeach()
