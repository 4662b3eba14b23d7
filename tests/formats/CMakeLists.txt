godwit_test(formats SOURCES containers_test.cpp weights_test.cpp LIBRARIES godwit_formats)
