godwit_test(engine SOURCES engine_test.cpp plan_test.cpp LIBRARIES godwit_backends godwit_engine)
