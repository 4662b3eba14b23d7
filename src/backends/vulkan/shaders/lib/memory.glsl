// Typed access to device addresses. No buffer is bound, so none has a limit on its range.
//
// Floats(address).at[i] reaches 2 GB from `address`. Whatever may lie further, such as a row of
// weights or an entry of the cache, gets an address of its own from advance().

#define ARRAY_OF(Name, Element, alignment) \
  layout(buffer_reference, scalar, buffer_reference_align = alignment) buffer Name { Element at[]; }

// ConstName is for memory that nothing writes during the dispatch. Drivers may then reorder its
// loads, and fetch what all threads share through a scalar cache.
#define ARRAYS_OF(Name, Element, alignment) \
  ARRAY_OF(Name, Element, alignment);       \
  restrict readonly ARRAY_OF(Const##Name, Element, alignment)

ARRAYS_OF(Bytes, uint8_t, 1);
ARRAYS_OF(Shorts, uint16_t, 2);
ARRAYS_OF(Words, uint, 4);
ARRAYS_OF(Ints, int, 4);
ARRAYS_OF(Floats, float, 4);
ARRAYS_OF(Addresses, Address, 8);
ARRAYS_OF(WordPairs, uvec2, 8);
ARRAYS_OF(WordQuads, uvec4, 16);
ARRAYS_OF(FloatQuads, vec4, 16);

const Address kAbsent = 0;

Address advance(Address address, int64_t count, int bytes) {
  return address + Address(count * bytes);
}

// DType.
const int kF32 = 0, kF16 = 1, kBF16 = 2, kI32 = 3, kI64 = 4, kU8 = 5, kBool = 6;

int float_bytes(int type) { return type == kF32 ? 4 : 2; }

const float kLargestHalf = 65504;

float from_f16(uint bits) { return unpackHalf2x16(bits).x; }
float from_bf16(uint bits) { return uintBitsToFloat(bits << 16); }

// Rounds to nearest even, which packHalf2x16 does not promise.
uint to_f16(float value) {
  const uint bits = floatBitsToUint(value);
  const uint magnitude = bits & ~kSignBit;
  uint result;
  if (magnitude >= 0x47800000u) {
    result = magnitude > kInfinityBits ? 0x7e00u : 0x7c00u;
  } else if (magnitude < 0x38800000u) {
    result = uint(roundEven(uintBitsToFloat(magnitude) * 16777216.0));
  } else {
    result = (magnitude - 0x38000000u + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
  }
  return result | (bits >> 16 & 0x8000u);
}

// The largest f16 stands for anything larger. NaN stays NaN.
uint to_saturated_f16(float value) {
  const uint bits = to_f16(value);
  return (bits & 0x7fffu) == 0x7c00u ? bits - 1 : bits;
}

uint to_bf16(float value) {
  const uint bits = floatBitsToUint(value);
  if (is_nan(value)) return bits >> 16 | 0x40u;
  return (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
}

float load_element(Address data, int type, int index) {
  if (type == kF32) return Floats(data).at[index];
  const uint bits = uint(Shorts(data).at[index]);
  return type == kBF16 ? from_bf16(bits) : from_f16(bits);
}

void store_element(Address data, int type, int index, float value) {
  if (type == kF32) {
    Floats(data).at[index] = value;
  } else {
    Shorts(data).at[index] = uint16_t(type == kBF16 ? to_bf16(value) : to_saturated_f16(value));
  }
}

Address row_address(Matrix matrix, int row) {
  return advance(matrix.data, row, matrix.cols * float_bytes(matrix.type));
}

float load(Matrix matrix, int row, int col) {
  return load_element(row_address(matrix, row), matrix.type, col);
}

void store(Matrix matrix, int row, int col, float value) {
  store_element(row_address(matrix, row), matrix.type, col, value);
}
