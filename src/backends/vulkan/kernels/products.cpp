#include "backends/vulkan/kernels/products.h"

#include <algorithm>
#include <bit>

#include "backends/vulkan/decoders.h"
#include "backends/vulkan/kernels/quads.h"
#include "ops/residual_ops.h"

namespace godwit::vulkan {
namespace {

constexpr int kMostTokens = 4;
constexpr int kMostSteps = 6;
constexpr int kTeamThreads = 128;  ///< that narrow teams fill together
/// Below this many weights, a product is bound by the length of each thread's work.
constexpr int64_t kFewWeights = 4 << 20;

/// A power of two within a subgroup, or else whole subgroups.
int lanes_for(int wanted, int most, int subgroup_size) {
  if (wanted > subgroup_size && most >= subgroup_size) {
    return std::min(round_up(wanted, subgroup_size), most / subgroup_size * subgroup_size);
  }
  return static_cast<int>(std::clamp(std::bit_ceil(static_cast<unsigned>(wanted)), 4u,
                                     std::bit_floor(static_cast<unsigned>(most))));
}

Teams teams_for(const Traits& traits, int rows, int64_t slots, int64_t cols, bool is_gated) {
  const Teams::Rows input = Teams::sharing_weights(rows);
  const int outputs = rows == 1 ? 2 : 4;
  if (slots * cols < kFewWeights) return {traits, input, cols, {outputs, 2}};
  if (is_gated || slots >= cols) return {traits, input, cols, {outputs, kMostSteps}};
  // Few long rows are done soonest by workgroups that a large GPU can all start at once.
  const Teams repeating(traits, input, cols, {.outputs = 1, .octets = 3, .rounds = 5});
  return repeating.can_repeat() ? repeating : Teams(traits, input, cols, {outputs, 3});
}

/// The kernel of a prefill product, and the outputs in its tiles.
struct Tiler {
  Kernel kernel;
  int outputs = kTileOutputs;
};

/// Few outputs of long rows get narrow tiles, which are twice as many. Both give the same bits.
Tiler matrix_tiler(const Factor& weights, const Tensor& y, bool is_grouped, const Traits& traits) {
  const int outputs = is_grouped || weights.rows >= weights.cols ? kTileOutputs : kTileOutputs / 2;
  const bool skips = is_grouped || y.rows < kMatrixTileTokens;
  return {{"matmul_matrices",
           kMatrixTileTokens,
           {packed_format(weights.type), static_cast<int>(y.type), traits.matrix_side,
            traits.subgroup_size, outputs, skips, y.cols % 8 == 0}},
          outputs};
}

Kernel matmul_kernel(int form, WeightType weight_type, DType output_type) {
  const int format = packed_format(weight_type);
  const auto output = static_cast<int>(output_type);
  if (form == kFloats) return {"matmul", kMaxThreads, {format, output}};
  const CodeGroups groups = code_groups(weight_type);
  return {"matmul_dot",
          kMaxThreads,
          {format, output, groups.weights == 16 ? 1 : 2, groups.has_minimum}};
}

}  // namespace

Weights mirror(const Factor& factor, Launcher& launcher) {
  return {factor.data, codebook(factor.type, launcher), static_cast<int>(factor.rows),
          static_cast<int>(packed_row_bytes(factor))};
}

Teams::Rows Teams::sharing_weights(int rows) {
  return rows == 1 ? Rows{.together = 1, .known = 1} : Rows{.together = kMostTokens};
}

Teams::Teams(const Traits& traits, Rows rows, int64_t cols, Share share, int least_teams)
    : rows_(rows),
      outputs_(share.outputs),
      octets_(static_cast<int>(cols / 8)),
      lanes_(lanes_for(ceil_div(octets_, share.octets), kMaxThreads / least_teams,
                       traits.subgroup_size)),
      span_(std::min(lanes_, traits.subgroup_size)),
      threads_(
          round_up(std::max(least_teams, kTeamThreads / lanes_) * lanes_, traits.subgroup_size)),
      rounds_(can_repeat() ? share.rounds : 1) {}

bool Teams::can_repeat() const {
  return rows_.together == 1 && octets_ % lanes_ == 0 && octets_ / lanes_ <= kMostSteps;
}

Kernel Teams::kernel(std::string_view shader, WeightType even, WeightType odd,
                     std::array<int32_t, 2> own) const {
  const int each = ceil_div(octets_, lanes_);
  const int steps = ceil_div(each, ceil_div(each, kMostSteps));
  return {shader,
          threads_,
          {own[0], own[1], rows_.together, packed_format(even), packed_format(odd), lanes_, steps,
           octets_ == steps * lanes_, outputs_, rows_.known, rounds_, span_}};
}

Tensor Products::scratch(DType type, int rows, int64_t cols) {
  Tensor made{.type = type, .rows = rows, .cols = static_cast<int>(cols)};
  made.data = launcher_.workspace().take(made.bytes());
  return made;
}

void Products::matvec(const Factor& weights, const Factor& up, const Tensor& x, const Tensor& y) {
  const int64_t slots = up.data ? 2 * weights.rows : weights.rows;
  const Teams teams = teams_for(launcher_.traits(), y.rows, slots, weights.cols, up.data);
  const Kernel kernel =
      teams.kernel("matvec", weights.type, up.data ? up.type : weights.type, {up.data ? 1 : 0});
  dispatch(kernel, ceil_div(slots, teams.slots()) * ceil_div(y.rows, teams.tokens()),
           MatvecArgs{mirror(weights, launcher_), mirror(up, launcher_), mirror_f32(x),
                      mirror_f32(y), y.rows});
}

bool Products::uses_matrices() const {
  return precision_ == Precision::kFast && launcher_.traits().cooperative_matrices;
}

int Products::form_for(WeightType type) const {
  if (uses_matrices()) return kHalves;
  const bool uses_dot = precision_ == Precision::kFast && launcher_.traits().integer_dot;
  return uses_dot && code_groups(type).weights > 0 ? kBytes : kFloats;
}

Operand Products::operand(const Source& source, int form) {
  const Tensor& x = source.x;
  if (form == kFloats && source.kind == kPlain) return {mirror_f32(x), nullptr};
  constexpr std::array kTypes = {DType::kF32, DType::kF16, DType::kU8};
  Operand made{mirror(scratch(kTypes.at(form), x.rows, x.cols)), nullptr};
  if (form != kFloats) {
    made.scales = scratch(DType::kF32, x.rows, form == kHalves ? 1 : x.cols / 8).data;
  }
  dispatch({"operand", 128, {source.kind, form, MixStreams::kMaxStreams}}, x.rows,
           OperandArgs{mirror(x), mirror(source.other), made, source.gain, source.streams,
                       source.epsilon});
  return made;
}

Operands Products::operands(const Source& source, std::span<const Factor> factors) {
  Operands made{};
  Source next = source;
  for (const Factor& factor : factors) {
    const int form = form_for(factor.type);
    if (!factor.data || made.at(form).values.data) continue;
    made.at(form) = operand(next, form);
    if (source.kind == kNormed) next.other = {};  // one dispatch writes the streams' scales
  }
  return made;
}

Grouping Products::group(const Tensor& ids, int experts) {
  const int choices = ids.rows * ids.cols;
  // Only an expert's last tile has room to spare.
  const int tiles = choices / tile_tokens() + std::min(experts, choices);
  Arena& workspace = launcher_.workspace();
  const Groups groups{workspace.take<int32_t>(choices), workspace.take<ExpertTile>(tiles)};
  dispatch({"group_experts", kMaxThreads, {Route::kMaxExperts}}, 1,
           GroupArgs{groups, ids.data, choices, experts, tiles, tile_tokens()});
  return {groups, tiles};
}

void Products::matmul(const Factor& weights, const Operands& x, const Tensor& y,
                      const Grouping& grouping, int uses) {
  const int form = form_for(weights.type);
  const Tiler tiler = form == kHalves
                          ? matrix_tiler(weights, y, grouping.tiles > 0, launcher_.traits())
                          : Tiler{matmul_kernel(form, weights.type, y.type)};
  const int64_t tiles = grouping.tiles > 0 ? grouping.tiles : ceil_div(y.rows, tile_tokens());
  dispatch(
      tiler.kernel, tiles * ceil_div(weights.rows, tiler.outputs),
      MatmulArgs{mirror(weights, launcher_), x.at(form), mirror(y), grouping.groups, y.rows, uses});
}

}  // namespace godwit::vulkan
