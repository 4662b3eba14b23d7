// What the bytes of a compressed cache's record mean: formats/kv_records.h and ops/cache_entry.h.
// Include lib/cache.glsl first.

#include "args/records.h"

ARRAY_OF(WordTriples, uvec3, 4);

// KvCoding.
const int kUncoded = 0, kBytes = 1, kTrellis = 2, kTurbo = 3, kQjl = 4;

const int kChunk = 32;
const int kByteCentre = 128;
const int kSketchSigns = 256, kSketchedDim = 128;

struct RecordPlace {
  Address codes;
  Address tag;
};

RecordPlace record_place(CacheSide side, int64_t entry) {
  const int code_bytes = 4 * side.records.code_words, tag_bytes = 2 * side.records.tag_halves;
  const int within = int(entry) & (1 << side.plane.page_shift) - 1;
  const Address page = advance(side.plane.data, entry - within, code_bytes + tag_bytes);
  return RecordPlace(page + within * code_bytes,
                     page + ((code_bytes << side.plane.page_shift) + within * tag_bytes));
}

uint read_tag(RecordLayout records, RecordPlace place) {
  return records.tag_halves > 1 ? Words(place.tag).at[0] : uint(Shorts(place.tag).at[0]);
}

bool is_exact(ExactWindow window, int token, int position) {
  return token < window.first ||
         (window.span > 0 && token > (position | window.grain - 1) - window.span);
}

Address kept_address(CacheSide side, ExactWindow window, int slot, int token) {
  const int place = token < window.first ? token : window.first + token % window.ring;
  return advance(side.kept, slot * (window.first + window.ring) + place,
                 side.fresh.cols * float_bytes(side.fresh.type));
}

// Each decoder below gives the four features from 8 * octet + 4 * part on. The two parts of an
// octet read the same words.

uvec4 fields(uint word, uint bits) {
  return uvec4(word) >> bits * uvec4(0, 1, 2, 3) & (1u << bits) - 1;
}

// Our chunks take turns at octets.
int chunk_of(int dim, int octet) { return octet & (dim >> 5) - 1; }
int turn_of(int dim, int octet) { return octet >> findLSB(dim >> 5); }

// The words that hold an octet of bytes, or the planes of its chunk of a trellis.
uvec4 octet_codes(RecordLayout records, Address codes, int dim, int octet) {
  const int chunk = chunk_of(dim, octet);
  if (records.coding == kBytes) {
    return uvec4(WordPairs(codes).at[4 * chunk + turn_of(dim, octet)], 0, 0);
  }
  if (records.bits == 2) return uvec4(WordPairs(codes).at[chunk], 0, 0);
  if (records.bits == 3) return uvec4(WordTriples(codes).at[chunk], 0);
  return WordQuads(codes).at[chunk];
}

// Moves four bits of a plane to the bottom of four bytes.
uint spread(uint plane, int step) { return (plane >> step & 15u) * 0x204081u & 0x01010101u; }

vec4 trellis_levels(RecordLayout records, uvec4 planes, int step) {
  const uint path = planes.x;
  uint indices = spread(path << 2, step) | spread(path ^ path << 1 ^ path << 3, step) << 1;
  [[unroll]] for (int i = 1; i < 4; ++i)
    indices |= spread(planes[i], step) << i + 1;
  const vec4 offsets = vec4(fields(indices, 8)) - records.levels[0];
  return offsets * (1 + records.levels[1] * offsets * offsets);
}

// From octet_codes(), which a caller can then load well ahead.
vec4 decode_codes(RecordLayout records, uvec4 words, uint tag, int dim, int octet, int part) {
  const vec2 scalars = unpackHalf2x16(tag);
  const vec4 levels = records.coding == kBytes
                          ? vec4(fields(part == 0 ? words.x : words.y, 8)) - kByteCentre
                          : trellis_levels(records, words, 8 * turn_of(dim, octet) + 4 * part);
  return levels * scalars.x + scalars.y;
}

vec4 signs(uint octet_bits, int part) { return vec4(fields(octet_bits >> 4 * part, 1)) * 2 - 1; }

// An octet has 16 bits of codes, or 8 of signs, and the signs follow the codes.
vec4 turbo_features(RecordLayout records, Address codes, uint tag, int dim, int octet, int part) {
  const vec2 norms = unpackHalf2x16(tag);
  const bool is_sign = 8 * octet >= dim;
  const int first_bit = is_sign ? dim + 8 * octet : 16 * octet;
  const uint bits = Words(codes).at[first_bit >> 5] >> (first_bit & 31);
  if (is_sign) return norms.x * norms.y * signs(bits, part);
  const vec4 offsets = vec4(fields(bits >> 8 * part, 2)) - 1.5;
  return norms.x * sign(offsets) *
         mix(vec4(records.levels[0]), vec4(records.levels[1]), greaterThan(abs(offsets), vec4(1)));
}

// The features before the signs are zeros.
vec4 qjl_features(Address codes, uint tag, int dim, int octet, int part) {
  const int first = 8 * octet - dim;
  const float norm = first < 0 ? 0 : from_bf16(first < kSketchSigns ? tag : tag >> 16);
  return norm * signs(uint(Bytes(codes).at[max(first, 0) >> 3]), part);
}

// A caller that knows the layout's coding and bits as constants keeps only that decoder.
vec4 decode_record(RecordLayout records, Address codes, uint tag, int dim, int octet, int part) {
  if (records.coding == kTurbo) return turbo_features(records, codes, tag, dim, octet, part);
  if (records.coding == kQjl) return qjl_features(codes, tag, dim, octet, part);
  return decode_codes(records, octet_codes(records, codes, dim, octet), tag, dim, octet, part);
}
