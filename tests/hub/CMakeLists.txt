godwit_test(hub SOURCES hub_test.cpp LIBRARIES godwit_hub)
