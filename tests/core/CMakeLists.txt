godwit_test(core SOURCES core_test.cpp LIBRARIES godwit_core)
