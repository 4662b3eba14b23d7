// The kernel library, as a table of each op's fields. godwit/ops passes them by name.
#include <nanobind/stl/string_view.h>

#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>

#include "formats/weight_types.h"
#include "godwit/godwit.h"
#include "native/bindings.h"
#include "native/call.h"
#include "native/indices.h"

namespace godwit::python {
namespace {

namespace tq = turboquant;

/// Python spells them in lower case.
const auto kWeightTypeNames = [] {
  std::array<std::string, kWeightTypes.size()> names;
  for (const WeightType type : kWeightTypes) {
    for (const char c : type_name(type)) {
      names[static_cast<size_t>(type)] += c >= 'A' && c <= 'Z' ? char(c - 'A' + 'a') : c;
    }
  }
  return names;
}();

/// A member of a struct, and the keyword or attribute that it is read from.
struct Member {
  template <class T>
  Member(const char* key, T& target);

  const char* name;
  void* address;
  void (*read)(Call& call, const Field& field, void* address);
};

#define M(name) Member(#name, op.name)

void fill(Call& call, const Field& from, std::initializer_list<Member> members) {
  for (const Member& member : members) member.read(call, from[member.name], member.address);
}

/// Whether an argument made of attributes is given. Its class is known by one of them.
bool is_given(const Field& field, const char* attribute, std::string_view expected) {
  if (field && !nb::hasattr(field.value(), attribute)) field.mistyped(expected);
  return static_cast<bool>(field);
}

void expect_packed_for(const Call& call, const Field& weight) {
  const std::string kind = as_utf8(weight["packed_for"].value());
  if (kind != call.device_kind()) {
    weight.refuse(fmt::format("it was packed for {}, not {}", kind, call.device_kind()));
  }
}

template <class Enum>
Enum enumerator(const Field& field) {
  if constexpr (std::is_same_v<Enum, Phase>) {
    return field.choice<Enum>({"decode", "prefill"});
  } else if constexpr (std::is_same_v<Enum, Precision>) {
    return field.choice<Enum>({"fast", "f32"});
  } else if constexpr (std::is_same_v<Enum, tq::Side>) {
    return field.choice<Enum>({"keys", "values"});
  } else if constexpr (std::is_same_v<Enum, tq::Residual>) {
    return field.choice<Enum>({"compatible", "unbiased", "least_squares"});
  } else {
    static_assert(std::is_same_v<Enum, WeightType>);
    return field.choice<Enum>(kWeightTypeNames);
  }
}

template <class Enum>
  requires std::is_enum_v<Enum>
void read(Call& /*call*/, const Field& field, Enum& to) {
  to = enumerator<Enum>(field);
}

void read(Call& /*call*/, const Field& field, bool& to) { to = field.truth(); }
void read(Call& /*call*/, const Field& field, int& to) { to = field.number<int>(); }
void read(Call& /*call*/, const Field& field, float& to) { to = field.number<float>(); }
void read(Call& call, const Field& field, Input& to) { to = call.input(field); }
void read(Call& call, const Field& field, Output& to) { to = call.output(field); }
void read(Call& call, const Field& field, Scalar& to) { to = call.scalar(field); }

void read(Call& call, const Field& field, ops::Weight& op) {
  if (!is_given(field, "packed", "a Weight from pack_weight")) return;
  fill(call, field, {M(type), M(rows), M(cols), M(packed)});
  expect_packed_for(call, field);
}

void read(Call& call, const Field& field, ops::ExpertWeights& op) {
  if (!is_given(field, "_addresses", "ExpertWeights")) return;
  op.addresses = call.input(field["_addresses"]);
  const Field first = field["_first"];
  fill(call, first, {M(type), M(rows), M(cols)});
  expect_packed_for(call, first);
}

void read(Call& call, const Field& field, ops::Batch& op) {
  if (!is_given(field, "table", "a Batch from describe_batch")) return;
  fill(call, field, {M(table), M(rows), M(sequences), M(phase), M(pages)});
}

void read(Call& call, const Field& field, ops::Rope& op) {
  if (is_given(field, "frequencies", "a Rope")) fill(call, field, {M(frequencies), M(amplitude)});
}

void read(Call& call, const Field& field, tq::Layout& op) {
  if (is_given(field, "capacity", "a Layout")) fill(call, field, {M(heads), M(capacity), M(dim)});
}

void read_selector(Call& call, const Field& from, qsa::Selector& op) {
  // total_tokens goes first, since the defaults of the next two inherit its faults.
  fill(call, from,
       {M(q), M(pooled), M(total_tokens), M(pos_start), M(logical_blocks), M(top_k), M(ratio),
        M(tf32)});
}

template <class T>
Member::Member(const char* key, T& target)
    : name(key), address(&target), read([](Call& call, const Field& field, void* to) {
        python::read(call, field, *static_cast<T*>(to));
      }) {}

/// `members` fills the op from the keywords.
template <class Op>
void run(const nb::dict& keywords, void (*members)(Call&, const Field&, Op&)) {
  Call call;
  Op op;
  const Field from(Op::kName, keywords);
  if constexpr (requires { op.selector; }) read_selector(call, from, op.selector);
  members(call, from, op);
  if constexpr (requires { check_indices(op); }) {
    call.run<Op>(op, check_indices);
  } else {
    call.run(op);
  }
}

#define OP(Op, ...)                                                                           \
  {Op::kName, [](const nb::dict& keywords) {                                                  \
     run<Op>(keywords,                                                                        \
             [](Call& call, const Field& from, Op& op) { fill(call, from, {__VA_ARGS__}); }); \
   }}

const std::unordered_map<std::string_view, void (*)(const nb::dict&)> kOps = {
    OP(ops::Linear, M(x), M(weight), M(phase), M(precision), M(out)),
    OP(ops::Route, M(logits), M(renormalize), M(ids), M(weights)),
    OP(ops::Experts, M(x), M(ids), M(weights), M(gate), M(up), M(down), M(shared_gate),
       M(shared_up), M(shared_down), M(shared_logit), M(phase), M(precision), M(out)),
    OP(ops::Argmax, M(logits), M(ids)),

    OP(ops::Norm, M(x), M(gain), M(epsilon), M(out)),
    OP(ops::MixStreams, M(residual), M(gain), M(epsilon), M(down), M(up), M(inject), M(phase),
       M(precision), M(out), M(inject_weights)),
    OP(ops::CombineStreams, M(residual), M(update), M(weights)),
    OP(ops::PleGate, M(residual), M(key), M(value), M(key_gain), M(query_gain), M(out_gain),
       M(epsilon), M(gated), M(normed)),
    OP(ops::MtpInput, M(embedding), M(residual), M(embedding_gain), M(hidden_gain), M(epsilon),
       M(embedding_weight), M(hidden_weight), M(phase), M(precision), M(out)),

    OP(ops::DescribeBatch, M(row_offsets), M(positions), M(slots), M(rope_positions), M(rows),
       M(table)),
    OP(ops::Conv, M(x), M(batch), M(kernel), M(dilation), M(history), M(out)),
    OP(ops::GatedDelta, M(qkv), M(batch), M(a), M(b), M(decay_rate), M(a_bias), M(tiled),
       M(snapshot_slots), M(source_slots), M(state), M(out)),
    OP(ops::GatedNorm, M(x), M(gate), M(gain), M(epsilon), M(sigmoid_gate), M(out)),

    OP(ops::PrepareAttention, M(q), M(k), M(v), M(batch), M(q_gain), M(k_gain), M(epsilon), M(rope),
       M(keys), M(values), M(q_out)),
    OP(ops::PrepareIndex, M(q), M(k), M(batch), M(q_gain), M(k_gain), M(epsilon), M(rope),
       M(block_tokens), M(pending), M(block_keys), M(q_out)),
    OP(ops::SelectBlocks, M(q), M(batch), M(block_keys), M(block_tokens), M(block_ids)),
    OP(ops::Attention, M(q), M(batch), M(keys), M(values), M(block_ids), M(block_tokens), M(gate),
       M(out)),

    OP(qsa::SelectBlocks, M(block_ids), M(block_valid), M(adjusted_scores)),
    OP(qsa::SelectDenseMask, M(mask)),
    OP(qsa::SelectRowTokens, M(token_ids), M(token_valid)),

    OP(tq::Encode, M(x), M(side), M(signs), M(first_token), M(layout), M(cache)),
    OP(tq::Decode, M(cache), M(side), M(layout), M(signs), M(as_scored), M(residual), M(out)),
    OP(tq::RotateQueries, M(q), M(signs), M(rotated)),
    OP(tq::Scores, M(rotated), M(layout), M(keys), M(scale), M(residual), M(out)),
    OP(tq::WeighValues, M(weights), M(layout), M(values), M(signs), M(out)),
    OP(tq::Attend, M(q), M(signs), M(layout), M(keys), M(values), M(tokens), M(scale), M(causal),
       M(residual), M(out)),

    OP(qjl::Encode, M(k), M(projection), M(blocks)),
    OP(qjl::Sketch, M(q), M(projection), M(sketch)),
    OP(qjl::Scores, M(sketch), M(blocks), M(out)),
    OP(qjl::MulMv, M(sketch), M(blocks), M(out)),
    OP(qjl::GetRows, M(blocks), M(indices), M(projection), M(out)),
};

/// A matrix of floats is taken for its bytes, and tells its own type.
ops::PackWeight read_stored(Call& call, const Field& from) {
  const Field stored = from["stored"];
  ops::PackWeight op{.stored = call.input(stored)};
  const DType element = op.stored.type;
  if (op.stored.rank != 2) stored.refuse("expected a matrix");
  if (element == DType::kU8) {
    op.type = enumerator<WeightType>(from["type"]);
  } else {
    if (element > DType::kBF16) stored.refuse("expected f32, f16, bf16 or u8");
    op.type = element == DType::kF32   ? WeightType::kF32
              : element == DType::kF16 ? WeightType::kF16
                                       : WeightType::kBF16;
    if (from["type"] && enumerator<WeightType>(from["type"]) != op.type) {
      stored.refuse("floats are packed as they are; any other type comes as bytes");
    }
    op.stored.type = DType::kU8;
    op.stored.shape[1] *= element_bytes(element);
    op.stored.strides[0] *= element_bytes(element);
  }
  const int64_t block_bytes = stored_bytes(op.type, block_weights(op.type));
  const int64_t cols = op.stored.shape[1] / block_bytes * block_weights(op.type);
  if (op.stored.shape[1] % block_bytes != 0) {
    stored.refuse(fmt::format("rows of {} bytes are not made of {} blocks of {}",
                              op.stored.shape[1], type_name(op.type), block_bytes));
  }
  if (std::max(op.stored.shape[0], cols) > INT32_MAX) stored.refuse("it is too large");
  op.cols = static_cast<int>(cols);
  return op;
}

void bind_packing(nb::module_& module) {
  module.def("plan_packing", [](const nb::kwargs& keywords) {
    Call call;
    const Field from(ops::PackWeight::kName, keywords);
    const ops::PackWeight op = read_stored(call, from);
    const auto rows = static_cast<int>(op.stored.shape[0]);
    const Device device = call.device();
    size_t bytes = 0;
    try {
      bytes = ops::packed_bytes(device, op.type, rows, op.cols);
    } catch (const Error& error) {  // which starts with a function that Python does not have
      const std::string_view message = error.what();
      from["stored"].refuse(message.substr(message.find(' ') + 1));
    }
    return nb::make_tuple(kWeightTypeNames[static_cast<size_t>(op.type)].c_str(), rows, op.cols,
                          bytes, call.device_kind());
  });
  module.def("pack_weight", [](const nb::kwargs& keywords) {
    Call call;
    const Field from(ops::PackWeight::kName, keywords);
    ops::PackWeight op = read_stored(call, from);
    op.packed = call.output(from["packed"]);
    call.run(op);
  });
}

template <class T>
nb::bytes to_bytes(const std::vector<T>& values) {
  return nb::bytes(values.data(), values.size() * sizeof(T));
}

template <class T>
T read_as(const Field& field) {
  Call call;
  T value{};
  read(call, field, value);
  return value;
}

template <class View>
auto host_bytes(const Field& field) {
  Call call;
  View view;
  read(call, field, view);
  if (!view || view.type != DType::kU8 || view.rank != 1 ||
      (view.shape[0] > 1 && view.strides[0] != 1)) {
    field.refuse("expected contiguous u8 with one axis");
  }
  if (!call.is_host()) field.refuse("it must be on the CPU");
  using Byte = std::conditional_t<std::is_same_v<View, Input>, const std::byte, std::byte>;
  return std::span(static_cast<Byte*>(view.data), view.shape[0]);
}

/// Adds a function of keywords, whose errors start with `label` or else with its name.
template <class Body>
void define(nb::module_& module, const char* name, Body /*body*/, const char* label = nullptr) {
  module.def(name, [prefix = label ? label : name](const nb::kwargs& keywords) {
    return Body()(Field(prefix, keywords));
  });
}

void bind_host_functions(nb::module_& module) {
  define(module, "table_bytes", [](const Field& from) {
    return ops::Batch::table_bytes(from["rows"].number(0), from["sequences"].number(0));
  });
  define(module, "make_projection", [](const Field& from) {
    return to_bytes(qjl::make_projection(from["seed"].number<uint64_t>()));
  });
  define(module, "make_signs", [](const Field& from) {
    return to_bytes(tq::make_signs(from["seed"].number<uint64_t>(), from["layer"].number(0),
                                   from["dim"].number<int>()));
  });
  define(module, "codebook", [](const Field& from) {
    const auto [c, b] = tq::codebook(from["dim"].number<int>());
    return nb::make_tuple(nb::make_tuple(c[0], c[1], c[2], c[3]), nb::make_tuple(b[0], b[1], b[2]));
  });
  define(module, "residual_scale", [](const Field& from) {
    return tq::residual_scale(read_as<tq::Residual>(from["residual"]), from["dim"].number<int>());
  });
  define(
      module, "cache_bytes",
      [](const Field& from) {
        return read_as<tq::Layout>(from["layout"]).bytes(read_as<tq::Side>(from["side"]));
      },
      "Layout");
  define(module, "inspect_blob", [](const Field& from) {
    const tq::BlobHeader header = tq::inspect_blob(host_bytes<Input>(from["blob"]));
    return nb::make_tuple(header.side == tq::Side::kKeys ? "keys" : "values", header.heads,
                          header.dim, header.tokens);
  });
  define(module, "save_blob", [](const Field& from) {
    const auto side = read_as<tq::Side>(from["side"]);
    const auto layout = read_as<tq::Layout>(from["layout"]);
    const auto cache = host_bytes<Input>(from["cache"]);
    const int tokens = from["tokens"].number<int>();
    return to_bytes(without_gil([&] { return tq::save_blob(side, layout, cache, tokens); }));
  });
  define(module, "load_blob", [](const Field& from) {
    const auto blob = host_bytes<Input>(from["blob"]);
    const auto side = read_as<tq::Side>(from["side"]);
    const auto layout = read_as<tq::Layout>(from["layout"]);
    const auto cache = host_bytes<Output>(from["cache"]);
    return without_gil([&] { return tq::load_blob(blob, side, layout, cache); });
  });
}

}  // namespace

void bind_ops(nb::module_& module) {
  module.def("run", [](const char* op, const nb::dict& keywords) { kOps.at(op)(keywords); });
  bind_packing(module);
  bind_host_functions(module);
}

}  // namespace godwit::python
