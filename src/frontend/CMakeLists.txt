# What the command and the Python package share.
godwit_library(frontend device_name.cpp fingerprint.cpp planned_model.cpp sampling.cpp)
target_link_libraries(godwit_frontend PUBLIC godwit_backends godwit_engine godwit_hub godwit_text
  PRIVATE PkgConfig::XXHASH)
