find_package(GTest QUIET)
if(TARGET GTest::gmock)
  set(GoogleMock_FOUND ON)
endif()
godwit_require(GTest=libgtest-dev GoogleMock=libgmock-dev)
include(GoogleTest)

# Tests spend their time in the code under test, and optimising them takes longer than they run.
add_compile_options(-O0)

# Builds only what `ctest -L unit` runs.
add_custom_target(unit_tests)

# godwit_test(NAME SOURCES file... LIBRARIES target...) makes build/tests/NAME_test.
function(godwit_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name}_test ${ARG_SOURCES})
  add_dependencies(unit_tests ${name}_test)
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name}_test PRIVATE ${ARG_LIBRARIES} GTest::gmock GTest::gtest_main)
  set_target_properties(${name}_test PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    PROPERTIES LABELS unit)
endfunction()

foreach(layer core formats ops backends library conformance text hub models engine grammar system)
  add_subdirectory(${layer})
endforeach()
