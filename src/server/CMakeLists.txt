# From a request's JSON to tokens, and back. It needs no engine, so it is fuzzed alone.
godwit_library(apis
  json_reader.cpp json_writer.cpp prompt.cpp reply.cpp reply_writer.cpp template_mapping.cpp
  apis/anthropic_reader.cpp apis/anthropic_writer.cpp apis/chat_completions.cpp apis/common.cpp
  apis/completions.cpp apis/openai.cpp apis/responses_reader.cpp apis/responses_writer.cpp
  apis/routes.cpp)
target_link_libraries(godwit_apis PUBLIC godwit_text)

godwit_library(server access.cpp http_server.cpp job.cpp metrics.cpp service.cpp)
target_link_libraries(godwit_server
  PUBLIC godwit_apis godwit_frontend godwit_grammar
  PRIVATE Boost::headers OpenSSL::Crypto godwit_page)

# GCC warns at length that ThreadSanitizer cannot see Asio's fences. Our own code uses none.
if(GODWIT_SANITIZE_THREADS AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  set_source_files_properties(http_server.cpp PROPERTIES COMPILE_OPTIONS -Wno-tsan)
endif()
