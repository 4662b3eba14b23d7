# Each test_*.py is one CTest test. They drive the godwit command and compare it with the Python
# oracles that scripts/test installs.

if(DEFINED ENV{GODWIT_VENV})
  set(GODWIT_VENV $ENV{GODWIT_VENV} CACHE PATH "" FORCE)
endif()
set(GODWIT_VENV ${PROJECT_SOURCE_DIR}/.venv CACHE PATH "The Python environment of the oracles")

file(GLOB test_files CONFIGURE_DEPENDS test_*.py)
foreach(file IN LISTS test_files)
  get_filename_component(name ${file} NAME_WE)
  string(REGEX REPLACE "^test_" "system." name ${name})
  add_test(NAME ${name} COMMAND ${GODWIT_VENV}/bin/python -m pytest --color=no ${file}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  # The expression matches pytest's last line when nothing passed or failed.
  set_tests_properties(${name} PROPERTIES
    LABELS system
    ENVIRONMENT GODWIT_BIN=${PROJECT_BINARY_DIR}/godwit
    ENVIRONMENT_MODIFICATION PYTHONDONTWRITEBYTECODE=unset:  # or each import of torch compiles it
    SKIP_REGULAR_EXPRESSION "\n=+ [0-9]+ skipped(, [0-9]+ warnings?)? in "
    TIMEOUT 1200)
endforeach()

# With no locale, as in a container, Python sets LC_CTYPE. ccache hashes that, so the wheel would be
# compiled from scratch.
set_property(TEST system.install APPEND PROPERTY ENVIRONMENT PYTHONCOERCECLOCALE=0)
