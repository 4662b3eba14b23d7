godwit_library(core error.cpp file.cpp json.cpp thread_pool.cpp)
target_link_libraries(godwit_core PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)
