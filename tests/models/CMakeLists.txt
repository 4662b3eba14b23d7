godwit_test(checkpoint SOURCES checkpoint_test.cpp config_test.cpp LIBRARIES godwit_models)
