#include "engine/text_windows.h"

#include <algorithm>
#include <cmath>

#include "engine/prefill.h"

namespace godwit {

int64_t read_windows(std::span<Engine* const> engines, std::span<const int32_t> tokens,
                     const std::function<void(const RowBlock&)>& visit, const Progress& progress) {
  // A token is scored before the step that it is fed in.
  engines.front()->require_in_vocabulary(tokens);
  const Capacity& capacity = engines.front()->capacity();
  const size_t context = capacity.context;
  for (size_t start = 0; start < tokens.size(); start += context) {
    const auto window = tokens.subspan(start, std::min(context, tokens.size() - start));
    for (Engine* engine : engines) engine->rewind(0, 0);
    for (size_t done = 0; done < window.size();) {
      const auto [phase, rows] = next_chunk(capacity, done, window.size() - done);
      const Feed feed{.tokens = window.subspan(done, rows)};
      for (Engine* engine : engines) engine->step(phase, {&feed, 1});
      for (int row = 0; row < rows; row += Capacity::kLogitRows) {
        const size_t count = std::min(Capacity::kLogitRows, rows - row);
        visit({row, count, window.subspan(done + 1, std::min(count, window.size() - done - 1))});
        done += count;
        if (progress) progress(start + done, tokens.size());
      }
    }
  }
  return ceil_div(std::ssize(tokens), capacity.context);
}

Prediction::Prediction(std::span<const float> row)
    : logits(row), best(std::max_element(row.begin(), row.end()) - row.begin()) {
  const float largest = row[best];
  double total = 0;
  for (const float logit : row) total += std::exp(logit - largest);
  log_total = largest + std::log(total);
}

}  // namespace godwit
