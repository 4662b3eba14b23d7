#version 460
// EnterCodec's keys, or its values. A workgroup codes one head of a row in shared memory, as
// formats/kv_encoder.h does. Its chains of barriers and the trellis's 32 steps bound it.

#include "lib/shader.glsl"

#include "args/codec.h"

STASHED_ARGUMENTS(EncodeArgs);

#include "lib/basis.glsl"
#include "lib/reduce.glsl"
#include "lib/rows.glsl"
#include "lib/trellis.glsl"
#include "lib/turboquant_code.glsl"

layout(constant_id = 1) const int kCoding = kTrellis;

const float kLimit = 30000;

// NaN stays NaN, so that damaged weights are still reported.
float clamped(float value, float limit) {
  return is_nan(value) ? value : clamp(value, -limit, limit);
}

int factors_row() { return args.is_key != 0 ? kKeyFactors : kValueFactors; }

Fit round_to_bytes(Address codes) {
  const int dim = args.codec.dim;
  float largest = 0;
  EACH(i, dim) largest = max(largest, abs(y[i]));
  largest = group_max(largest);
  const float factor = largest > 0 ? divide(kByteCentre - 1, largest) : 0;
  EACH(i, dim) {
    const float rounded = roundEven(product(y[i], factor));
    const float level = abs(rounded) < kByteCentre ? rounded : 0;
    terms[i] = product(level, y[i]);
    y[i] = level;
  }
  const float with_input = sum_terms();
  EACH(word, dim / 4) {
    const int first = element_at(dim / kChunk, word / 8, word % 8 * 4);
    uint bytes = 0;
    for (int i = 0; i < 4; ++i) bytes |= uint(y[first + i] + kByteCentre) << 8 * i;
    Words(codes).at[word] = bytes;
  }
  EACH(i, dim) terms[i] = y[i];
  return Fit(with_input, 0, sum_terms());
}

uint encode_ours(int head, Address codes) {
  const int dim = args.codec.dim;
  const bool is_key = args.is_key != 0;
  EACH(i, dim) x[i] = clamped(product(x[i], basis_at(head, factors_row(), i)), kLargestHalf);
  if (is_key) reflect_x(head);
  hadamard_x();
  EACH(i, dim) terms[i] = x[i] = clamped(x[i], kLimit);

  const float share = ldexp(1.0, -findLSB(dim));
  const float mean = is_key ? product(sum_terms(), share) : 0;
  EACH(i, dim) {
    y[i] = sum_of(x[i], -mean);
    terms[i] = product(y[i], y[i]);
  }
  const float squares = sum_terms();

  const RecordLayout records = args.side.records;
  const Levels levels = Levels(records.levels[0], records.levels[1], records.levels[2]);
  const Fit fit = kCoding == kBytes ? round_to_bytes(codes)
                                    : encode_trellis(levels, records.bits,
                                                     square_root(product(squares, share)), codes);
  const float top = kCoding == kBytes ? kByteCentre : level_at(levels, levels.centre);
  const uint scale = to_f16(
      clamped(fit.with_input > 0 ? divide(squares, fit.with_input) : squares, divide(kLimit, top)));
  const float offset = sum_of(mean, -product(product(from_f16(scale), fit.total), share));
  return is_key ? scale | to_f16(clamped(offset, kLimit)) << 16 : scale;
}

// Of the terms from `first` on. The borrowed codecs fix the order of this sum.
float length_in_order(int first, int count) {
  barrier();
  float squares = 0;
  for (int i = first; i < first + count; ++i)
    squares = sum_of(squares, product(terms[i], terms[i]));
  barrier();
  return square_root(squares);
}

// Packs the terms, which are small integers, the first in the lowest bits.
void pack_terms(Address words, int count, int bits) {
  barrier();
  EACH(word, count * bits / 32) {
    uint packed = 0;
    for (int i = 0; i < 32 / bits; ++i) packed |= uint(terms[word * 32 / bits + i]) << i * bits;
    Words(words).at[word] = packed;
  }
  barrier();
}

uint encode_turbo(int head, Address codes) {
  const int dim = args.codec.dim;
  const RecordLayout records = args.side.records;
  const float low = records.levels[0], high = records.levels[1];
  const float boundary = records.levels[2], middle = records.levels[3];
  EACH(i, dim) terms[i] = x[i];
  const float norm = length_in_order(0, dim);
  EACH(i, dim) {
    y[i] = product(x[i], divide(1, norm));
    x[i] = product(x[i], basis_at(head, factors_row(), i));
  }
  hadamard_x();
  if (norm < kTinyNorm) {
    EACH(word, records.code_words) Words(codes).at[word] = 0;
    return 0;
  }

  rotate_y(head, factors_row());
  EACH(i, dim) {
    const uint code = turboquant_code(y[i], boundary, middle);
    terms[i] = code;
    y[i] = sum_of(y[i], vec4(high, low, -low, -high)[code]);
  }
  pack_terms(codes, dim, 2);
  if (args.is_key == 0) return to_f16(norm);

  EACH(i, dim) terms[i] = y[i];
  const float residual = length_in_order(0, dim);
  EACH(i, dim) y[i] = product(y[i], divide(1, residual));
  rotate_y(head, kMirror);
  EACH(i, dim) terms[i] = float(residual > kTinyNorm && y[i] >= 0);
  pack_terms(codes + dim / 4, dim, 1);
  return to_f16(norm) | to_f16(residual) << 16;
}

uint encode_qjl(Address codes) {
  uint tag = 0;
  for (int part = 0; part < sketches(); ++part) {
    EACH(j, kSketchSigns) terms[j] = float(sketch(part, j) > 0);
    pack_terms(codes + part * kSketchSigns / 8, kSketchSigns, 1);
    EACH(i, args.codec.dim) terms[i] = x[i];
    tag |= to_bf16(length_in_order(part * kSketchedDim, sketched_dim())) << 16 * part;
  }
  return tag;
}

void main() {
  const int r = group_index() / args.codec.cache_heads;
  const int head = group_index() % args.codec.cache_heads;
  const Row row = row_at(args.table, r);
  const RecordPlace place = record_place(
      args.side, entry_index(args.side.plane, args.table, row.slot, head, row.position));
  load_head(args.side.fresh, r, head);
  const uint tag = kCoding == kQjl     ? encode_qjl(place.codes)
                   : kCoding == kTurbo ? encode_turbo(head, place.codes)
                                       : encode_ours(head, place.codes);
  EACH(i, args.side.records.tag_halves) Shorts(place.tag).at[i] = uint16_t(tag >> 16 * i);
  EACH(i, args.codec.dim) store(args.side.fresh, r, head * args.codec.dim + i, x[i]);
}
