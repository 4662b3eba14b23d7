godwit_test(ops SOURCES ops_test.cpp LIBRARIES godwit_ops)
