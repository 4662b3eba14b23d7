#pragma once

#include <string>
#include <vector>

#include "hub/cache.h"
#include "hub/repository.h"

namespace godwit::hub {

/// Puts the repository's files at `paths` into its snapshot, in order, after checking that the disk
/// has room for all that are missing. A file appears only once its hash has been checked; whatever
/// arrived before a failure stays for the next call to continue from.
void download(Repository& repository, const std::vector<std::string>& paths, const Cache& cache,
              const HubOptions& options, const Progress& progress);

}  // namespace godwit::hub
