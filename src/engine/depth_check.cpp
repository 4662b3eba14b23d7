#include "engine/depth_check.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "engine/squared_norms.h"
#include "ops/reference.h"

namespace godwit {
namespace {

/// A step's last row on the host, as a step of its own, with copies of whatever it reads.
class LastRow {
 public:
  LastRow(Backend& backend, const RowTable& step)
      : backend_(backend), index_(step.row_count - 1), table_(step) {
    Row* row = copy(step.rows + index_, 1);
    table_.runs = copy(step.runs + row->run, 1);
    table_.pages = copy(step.pages, size_t{1} * (row->slot + 1) * step.pages_per_slot);
    table_.rows = row;
    table_.row_count = table_.run_count = 1;
    row->run = 0;
  }

  const RowTable& table() const { return table_; }
  const Row& row() const { return *table_.rows; }

  Tensor row_of(const Tensor& x) {
    if (!x) return x;
    const size_t bytes = x.bytes() / x.rows;
    return {copy(static_cast<std::byte*>(x.data) + index_ * bytes, bytes), x.type, 1, x.cols};
  }

  CachePlane plane(CachePlane plane) {
    const int32_t* pages = table_.pages + int64_t{row().slot} * table_.pages_per_slot;
    const size_t count = *std::max_element(pages, pages + pages_for(row().position + 1)) + 1;
    plane.data = copy(static_cast<std::byte*>(plane.data),
                      (count * plane.heads << plane.page_shift) * plane.entry_bytes());
    return plane;
  }

  ExactEntries entries(ExactEntries side, const Window& window) {
    if (!side.fresh) return side;
    const size_t kept_rows = int64_t{row().slot + 1} * (window.first + window.ring);
    side.kept =
        copy(static_cast<std::byte*>(side.kept), kept_rows * side.fresh.bytes() / side.fresh.rows);
    side.fresh.data = copy(static_cast<std::byte*>(side.fresh.data), side.fresh.bytes());
    return side;
  }

 private:
  template <class T>
  T* copy(const T* from, size_t count) {
    const size_t bytes = count * sizeof(T);
    std::byte* to = copies_.emplace_back(bytes).data();
    if (bytes > 0) backend_.download(to, from, bytes);
    return reinterpret_cast<T*>(to);
  }

  Backend& backend_;
  int index_;
  RowTable table_;
  std::vector<std::vector<std::byte>> copies_;
};

Agreement compare(const SelectBlocks& op, LastRow& last) {
  if (!op.selection.is_sparse(last.row().position)) return {};
  const Tensor chosen = last.row_of(op.selection.blocks);
  std::vector<int32_t> best(chosen.cols);
  reference::run(
      SelectBlocks{last.table(),
                   last.row_of(op.q),
                   last.plane(op.block_keys),
                   {{best.data(), DType::kI32, 1, chosen.cols}, op.selection.block_tokens}});
  const auto is_chosen = [ids = std::span(chosen.row<int32_t>(0), chosen.cols)](int32_t id) {
    return std::ranges::find(ids, id) != ids.end();
  };
  return {std::ranges::count_if(best, is_chosen), chosen.cols};
}

/// Of a row's heads, the `member`th of each group.
std::vector<float> members(const Tensor& x, int groups, int group, int member) {
  const int width = x.cols / groups / group;
  std::vector<float> found(size_t{1} * groups * width);
  for (int i = 0; i < std::ssize(found); ++i) {
    found[i] = x.load(0, (i / width * group + member) * width + i % width);
  }
  return found;
}

Tensor as_row(std::vector<float>& values) {
  return {values.empty() ? nullptr : values.data(), DType::kF32, 1,
          static_cast<int>(values.size())};
}

double relative_error(const float* found, const float* expected, int count) {
  SquaredNorms norms;
  for (int i = 0; i < count; ++i) {
    norms.difference += std::pow(found[i] - expected[i], 2);
    norms.reference += std::pow(expected[i], 2);
  }
  return norms.relative_error();
}

double compare(const Attention& op, LastRow& last, ThreadPool& pool) {
  const Window& window = op.exact.window;
  const Attention whole{.table = last.table(),
                        .q = last.row_of(op.q),
                        .keys = last.plane(op.keys),
                        .values = last.plane(op.values),
                        .selection = {last.row_of(op.selection.blocks), op.selection.block_tokens},
                        .gate = last.row_of(op.gate),
                        .out = last.row_of(op.out),
                        .exact = {window, last.entries(op.exact.keys, window),
                                  last.entries(op.exact.values, window)}};
  std::vector<double> errors(op.group());
  pool.for_each(op.group(), [&](int64_t member, int /*thread*/) {
    const auto own = [&](const Tensor& x) {
      return members(x, op.keys.heads, op.group(), static_cast<int>(member));
    };
    std::vector<float> q = own(whole.q);
    std::vector<float> gate = own(whole.gate);
    const std::vector<float> found = own(whole.out);
    std::vector<float> expected(found.size());
    Attention part = whole;
    part.q = as_row(q);
    part.gate = as_row(gate);
    part.out = as_row(expected);
    reference::run(part);
    for (size_t first = 0; first < found.size(); first += op.keys.dim) {
      errors[member] =
          std::max(errors[member], relative_error(&found[first], &expected[first], op.keys.dim));
    }
  });
  return std::ranges::max(errors);
}

}  // namespace

DepthCheck check_latest_step(Engine& engine, ThreadPool& pool) {
  StepRunner& runner = engine.runner();
  const Program program = runner.record(engine.latest_step());
  const std::span<const Op> ops = program.ops();
  std::vector<size_t> checked;
  for (size_t i = 0; i < ops.size(); ++i) {
    if (std::holds_alternative<Attention>(ops[i])) checked.push_back(i);
  }
  if (checked.size() > 2) checked = {checked.front(), checked.back()};

  DepthCheck check;
  for (size_t done = 0; const size_t at : checked) {
    const auto executable = runner.compile(program, ops.subspan(done, at + 1 - done));
    executable->run();
    done = at + 1;
    const auto& attention = std::get<Attention>(ops[at]);
    LastRow last(runner.backend(), attention.table);
    check.phase = attention.table.phase;
    check.position = last.row().position;
    check.error = std::max(check.error, compare(attention, last, pool));
    if (const auto* select = std::get_if<SelectBlocks>(&ops[at - 1])) {
      check.blocks += compare(*select, last);
    }
  }
  return check;
}

void require_accurate(const DepthCheck& check) {
  require(check.error < kMaxCheckedError,
          "check failed: at position {}, attention differs from the reference by {:.2f}%, and the "
          "limit is {:.0f}%",
          check.position, 100 * check.error, 100 * kMaxCheckedError);
  require(check.blocks.share() >= kMinAgreement,
          "check failed: at position {}, the reference chose {:.1f}% of the same blocks, and "
          "{:.0f}% is needed",
          check.position, 100 * check.blocks.share(), 100 * kMinAgreement);
}

}  // namespace godwit
