#include "cli/commands.h"
#include "cli/console.h"
#include "cli/planned_model.h"

namespace godwit::cli {

void pull(const std::string& model) { print(locate_model(model, true).string() + "\n"); }

}  // namespace godwit::cli
