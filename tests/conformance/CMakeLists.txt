# The golden vectors in the folder that GODWIT_VECTORS names, on every device.
godwit_device_test(conformance
  qjl_shader.cpp
  qjl_test.cpp
  turboquant_test.cpp
  qsa_test.cpp
  vector_file.cpp)
target_link_libraries(conformance_test PRIVATE
  godwit_codec_rig nlohmann_json::nlohmann_json OpenSSL::Crypto)
set_source_files_properties(vector_file.cpp PROPERTIES
  COMPILE_DEFINITIONS GODWIT_DEFAULT_VECTORS="${PROJECT_SOURCE_DIR}/../shared/vectors")
if(GODWIT_VULKAN)
  add_dependencies(conformance_test qjl_shader)
  set_source_files_properties(qjl_shader.cpp PROPERTIES
    COMPILE_DEFINITIONS GODWIT_QJL_SHADER="${PROJECT_BINARY_DIR}/qjl.spv")
endif()

# An entry of its own, as CTest would report its failure as a skip beside tests that lack vectors.
add_test(NAME conformance.vulkan_shader
  COMMAND conformance_test --gtest_brief=1 --gtest_filter=On/*/vulkan_shader)
set_tests_properties(conformance.vulkan_shader PROPERTIES LABELS unit)

get_directory_property(tests TESTS)
set_tests_properties(${tests} PROPERTIES SKIP_REGULAR_EXPRESSION "unusable: ")
