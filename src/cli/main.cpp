#include <exception>
#include <new>

#include "cli/arguments.h"
#include "cli/console.h"

int main(int argc, char** argv) {
  using namespace godwit::cli;
  prepare_streams();
  try {
    parse_arguments(argc, argv)();
    return 0;
  } catch (const UsageError& error) {
    report_error(error.what());
    return 2;
  } catch (const std::bad_alloc&) {
    report_error("out of host memory");
  } catch (const std::exception& error) {
    report_error(error.what());
  }
  return 1;
}
