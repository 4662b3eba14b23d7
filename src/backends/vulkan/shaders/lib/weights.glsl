// Decodes weights, eight at a time. `format` is a WeightType, plus kRegrouped where packing changed
// the layout. It should be a specialisation constant, which leaves one decoder in the pipeline.
// `codebook` is what vulkan::codebook() gives for it. A matrix starts on a multiple of 16 bytes.

#include "lib/formats/fields.glsl"
#include "lib/formats/grids.glsl"
#include "lib/formats/grouped_blocks.glsl"
#include "lib/formats/regrouped.glsl"
#include "lib/formats/small_blocks.glsl"
#include "lib/formats/small_floats.glsl"
#include "lib/octets.glsl"

// WeightType, whose first three are DType's kF32, kF16 and kBF16.
const int kQ8_0 = 3, kQ4_0 = 4, kQ4_K = 5, kQ5_K = 6, kQ6_K = 7, kIQ4_NL = 8, kQ4_1 = 9, kQ5_0 = 10,
          kQ5_1 = 11, kQ2_0 = 12, kQ2_K = 13, kQ3_K = 14, kIQ4_XS = 15, kIQ1_S = 16, kIQ1_M = 17,
          kIQ2_XXS = 18, kIQ2_XS = 19, kIQ2_S = 20, kIQ3_XXS = 21, kIQ3_S = 22, kMXFP4 = 23,
          kF8_E4M3 = 24, kFP8 = 25, kNVFP4 = 26;

// The block that holds `col`, and its place there.
#define IN_BLOCK(weights, bytes) row + col / weights *bytes, col % weights

// The codes of columns `col` to `col + 7`, for any format but those of whole floats.
Codes fetch_codes(int format, Address row, uint col, Address codebook) {
  // clang-format off
  switch (format) {
    case kQ8_0: return q8_0(IN_BLOCK(32, 34));
    case kQ4_0: return q4_0(IN_BLOCK(32, 18));
    case kQ4_K: return six_bit_scaled(IN_BLOCK(256, 144), false);
    case kQ5_K: return six_bit_scaled(IN_BLOCK(256, 176), true);
    case kQ6_K: return q6_k(IN_BLOCK(256, 210));
    case kIQ4_NL: return iq4_nl(IN_BLOCK(32, 18), codebook);
    case kQ4_1: return q4_1(IN_BLOCK(32, 20));
    case kQ5_0: return q5_0(IN_BLOCK(32, 22));
    case kQ5_1: return q5_1(IN_BLOCK(32, 24));
    case kQ2_0: return q2_0(IN_BLOCK(64, 18));
    case kQ2_K: return q2_k(IN_BLOCK(256, 84));
    case kQ3_K: return q3_k(IN_BLOCK(256, 110));
    case kIQ4_XS: return iq4_xs(IN_BLOCK(256, 136), codebook);
    case kIQ1_S: return iq1_s(IN_BLOCK(256, 50), codebook);
    case kIQ1_M: return iq1_m(IN_BLOCK(256, 56), codebook);
    case kIQ2_XXS: return iq2_xxs(IN_BLOCK(256, 66), codebook);
    case kIQ2_XS: return iq2_xs(IN_BLOCK(256, 74), codebook);
    case kIQ2_S: return iq2_s(IN_BLOCK(256, 82), codebook);
    case kIQ3_XXS: return iq3_xxs(IN_BLOCK(256, 98), codebook);
    case kIQ3_S: return iq3_s(IN_BLOCK(256, 110), codebook);
    case kMXFP4: return mxfp4(IN_BLOCK(32, 17), codebook);
    default: return nvfp4(IN_BLOCK(128, 76), codebook);
  }
  // clang-format on
}

bool is_floats(int format) { return format <= kBF16 || format == kF8_E4M3 || format == kFP8; }

// Eight weights on their way from memory. In the commonest formats nothing has touched the words
// yet, so a thread that keeps them goes on without waiting.
struct Fetched {
  uvec4 low, high;
};

Fetched as_fetched(mat2x4 octet) {
  return Fetched(floatBitsToUint(octet[0]), floatBitsToUint(octet[1]));
}

// Eight columns from `col + ahead` on, where those two and the row's length are multiples of 8. A
// constant `ahead` usually costs no arithmetic.
Fetched fetch_octet(int format, Address row, uint col, uint ahead, Address codebook) {
  if (format >= kRegrouped) {
    return Fetched(fetch_regrouped(row, col + ahead % kGroupWeights, ahead / kGroupWeights,
                                   format == kRegrouped + kQ8_0 ? 8 : 4),
                   uvec4(0));
  }
  col += ahead;
  if (format == kF32) return as_fetched(load_octet(kF32, row, col));
  if (format <= kBF16) return Fetched(ConstWordQuads(row + col * 2).at[0], uvec4(0));
  if (format == kF8_E4M3) return as_fetched(eight_e4m3(row, col));
  if (format == kFP8) return as_fetched(fp8(IN_BLOCK(128, 132)));
  const Codes octet = fetch_codes(format, row, col, codebook);
  return Fetched(uvec4(octet.codes, floatBitsToUint(vec2(octet.scale, octet.minimum))), uvec4(0));
}

// For any format but those of floats.
Codes codes_of(int format, Fetched fetched, Address codebook) {
  const uvec4 words = fetched.low;
  if (format < kRegrouped)
    return Codes(words.xy, uintBitsToFloat(words.z), uintBitsToFloat(words.w));
  const float scale = regrouped_scale(words);
  if (format == kRegrouped + kQ8_0) return Codes(words.xy, scale, 0);
  if (format == kRegrouped + kQ4_0) return Codes(centred(nibble_bytes(words.x), 8), scale, 0);
  return Codes(levels(codebook, nibble_bytes(words.x)), scale, 0);
}

Codes decode_codes(int format, Address row, uint col, Address codebook) {
  return codes_of(format, fetch_octet(format, row, col, 0, codebook), codebook);
}

// Eight weights, each `scale * value - minimum`.
struct Levels {
  mat2x4 values;
  float scale;
  float minimum;
};

// Zero, though no compiler knows it, as dispatches are flat. A constant that it is added to stays
// in a register, and what uses it waits for whatever a shader has mixed into it.
uint hidden_zero = (gl_NumWorkGroups.y - 1) * gl_LocalInvocationIndex;

// The field of `bits` bits from bit `first` on in each byte, less `zero`. Each is set in the
// fraction of a power of two, as some GPUs convert integers at an eighth of their rate.
vec4 field_values(uint word, uint first, uint bits, float zero) {
  const uvec4 shifts = uvec4(0, 8, 0, 8) + first;
  const uvec4 powers = 150 - shifts << 23;
  const uvec4 fields = uvec2(word, word >> 16).xxyy & uvec4((1u << bits) - 1) << shifts;
  precise const vec4 values =
      uintBitsToFloat(fields | powers + hidden_zero) - (uintBitsToFloat(powers) + zero);
  return values;
}

Levels levels_of(int format, Fetched fetched, Address codebook) {
  const uvec4 words = fetched.low;
  if (format == kF16 || format == kBF16) return Levels(eight_halves(format, words), 1, 0);
  if (is_floats(format)) {
    return Levels(mat2x4(uintBitsToFloat(words), uintBitsToFloat(fetched.high)), 1, 0);
  }
  if (format == kRegrouped + kQ4_0) {
    return Levels(mat2x4(field_values(words.x, 0, 4, 8), field_values(words.x, 4, 4, 8)),
                  regrouped_scale(words), 0);
  }
  const Codes octet = codes_of(format, fetched, codebook);
  return Levels(
      mat2x4(field_values(octet.codes.x, 0, 8, 128), field_values(octet.codes.y, 0, 8, 128)),
      octet.scale, octet.minimum);
}

// Adds the eight products to `sum` in an order that no compiler may change.
float add_products(float sum, Levels weights, mat2x4 x) {
  precise float result =
      fma(weights.scale, add_products(uintBitsToFloat(hidden_zero), weights.values, x), sum);
  if (weights.minimum != 0) {
    precise const vec4 pairs = x[0] + x[1];
    result = fma(-weights.minimum, (pairs.x + pairs.y) + (pairs.z + pairs.w), result);
  }
  return result;
}

mat2x4 weights_of(int format, Fetched fetched, Address codebook) {
  const Levels octet = levels_of(format, fetched, codebook);
  if (is_floats(format)) return octet.values;
  const vec4 scale = vec4(octet.scale), origin = vec4(-octet.minimum);
  precise const mat2x4 weights =
      mat2x4(fma(octet.values[0], scale, origin), fma(octet.values[1], scale, origin));
  return weights;
}

mat2x4 decode_octet(int format, Address row, uint col, Address codebook) {
  return weights_of(format, fetch_octet(format, row, col, 0, codebook), codebook);
}

// One weight of a row of any length.
float decode_weight(int format, Address row, uint col, Address codebook) {
  if (format <= kBF16) return load_element(row, format, int(col));
  if (format == kF8_E4M3) return from_e4m3(byte_at(row, col)).x;
  const mat2x4 octet = decode_octet(format, row, col & ~7u, codebook);
  const vec4 quad = (col & 4) == 0 ? octet[0] : octet[1];
  const vec2 pair = (col & 2) == 0 ? quad.xy : quad.zw;
  return (col & 1) == 0 ? pair.x : pair.y;
}
