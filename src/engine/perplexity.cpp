#include "engine/perplexity.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "engine/generate.h"

namespace godwit {
namespace {

constexpr size_t kRows = Capacity::kLogitRows;

double surprisal(std::span<const float> logits, int32_t token) {
  const float largest = *std::max_element(logits.begin(), logits.end());
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - largest);
  return std::log(sum) + largest - logits[token];
}

/// `targets` holds the token that followed each of the first rows of `logits`.
double total_surprisal(std::span<const float> logits, size_t vocabulary,
                       std::span<const int32_t> targets, ThreadPool& pool) {
  std::array<double, kRows> each{};
  pool.for_each(std::ssize(targets), [&](int64_t row, int /*thread*/) {
    require(static_cast<size_t>(targets[row]) < vocabulary,
            "token id {} is outside the vocabulary of {}", targets[row], vocabulary);
    each[row] = surprisal(logits.subspan(row * vocabulary, vocabulary), targets[row]);
  });
  return std::accumulate(each.begin(), each.end(), 0.0);
}

}  // namespace

Perplexity measure_perplexity(Engine& engine, std::span<const int32_t> tokens, ThreadPool& pool,
                              const LogitSink& sink, const Progress& progress) {
  const size_t vocabulary = engine.config().vocab_size;
  const size_t context = engine.capacity().context;
  std::vector<float> buffer(kRows * vocabulary);
  Perplexity result;
  double total = 0;

  for (size_t start = 0; start < tokens.size(); start += context) {
    const auto window = tokens.subspan(start, std::min(context, tokens.size() - start));
    size_t step_start = 0;
    const auto score_step = [&](size_t step_end) {
      for (size_t row = step_start; row < step_end; row += kRows) {
        const size_t rows = std::min(kRows, step_end - row);
        const std::span<float> logits(buffer.data(), rows * vocabulary);
        engine.logits(static_cast<int>(row - step_start), logits);
        if (sink) sink(logits);
        const auto targets = window.subspan(row + 1, std::min(rows, window.size() - row - 1));
        total += total_surprisal(logits, vocabulary, targets, pool);
        if (progress) progress(start + row + rows, tokens.size());
      }
      step_start = step_end;
      return true;
    };
    engine.rewind(0, 0);
    prefill(engine, {.tokens = window}, score_step);
    result.scored += std::ssize(window) - 1;
    ++result.windows;
  }
  result.value = std::exp(total / static_cast<double>(result.scored));
  return result;
}

}  // namespace godwit
