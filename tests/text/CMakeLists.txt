add_executable(text_driver driver.cpp)
target_link_libraries(text_driver PRIVATE godwit_text)
set_target_properties(text_driver PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
