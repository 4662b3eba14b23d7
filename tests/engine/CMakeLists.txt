godwit_test(engine
  SOURCES cache_folder_test.cpp draft_policy_test.cpp drafting_test.cpp engine_test.cpp
    expert_policy_test.cpp kv_cache_test.cpp offload_plan_test.cpp offload_test.cpp plan_test.cpp
    prefix_cache_test.cpp relay_test.cpp scheduler_test.cpp
  LIBRARIES godwit_backends godwit_engine)
target_compile_definitions(engine_test PRIVATE GODWIT_SHARED="${PROJECT_SOURCE_DIR}/../shared")

# For the system tests, which have the checkpoints and the oracles.
add_executable(draft_driver draft_driver.cpp)
target_link_libraries(draft_driver PRIVATE godwit_frontend)
set_target_properties(draft_driver PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
