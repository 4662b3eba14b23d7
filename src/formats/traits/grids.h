// ggml's formats of one to three bits, which take four or eight weights at a time from a grid.
#pragma once

#include <array>
#include <bit>

#include "formats/traits/base.h"
#include "formats/traits/grid_data.h"

namespace godwit::format {

/// A block's weights are runs of kEntryWeights, and run r is entry `entry(b, r)` of kGrid. Each set
/// bit of `flips(b, i / 8)` moves one weight from the low levels to the high ones. Scale codes have
/// at most four bits.
///
/// An entry gives each of its weights a level from 0 to 7: byte j has weight j in its low nibble,
/// and in an entry of eight, weight j + 4 in its high one.
template <class Format>
struct Gridded : Indexed<Format> {
  static constexpr int kWeights = 256;
  static constexpr int kEntryWeights = 8;
  static constexpr bool kFlipsWholeEntries = false;
  static constexpr float kScaleBias = 0.5f;

  static constexpr auto grid() { return std::to_array(Format::kGrid); }

  template <class Block>
  GODWIT_HOST_DEVICE static int nibble(const Block& block, int i) {
    static constexpr auto kEntries = grid();  // a copy that GPUs can read too
    const uint32_t entry = kEntries[Format::entry(block, i / Format::kEntryWeights)];
    const int j = i % Format::kEntryWeights;
    return (entry >> (j % 4 * 8 + j / 4 * 4) & 7) | (Format::flips(block, i / 8) >> i % 8 & 1) << 3;
  }
};

/// Seven signs, and an eighth that makes the number of negative weights even.
GODWIT_HOST_DEVICE inline int even_signs(unsigned seven) {
  return seven | (std::popcount(seven) & 1) << 7;
}

/// Four runs of seven signs, then the scale code of their 32 weights.
struct SignsAndScale {
  uint16_t low, high;

  GODWIT_HOST_DEVICE int signs(int run) const {
    return even_signs((low | uint32_t{high} << 16) >> 7 * run & 127);
  }
  GODWIT_HOST_DEVICE int scale_code() const { return high >> 12; }
};

/// The grid's -1, 0 and 1, moved up by an eighth, or down when flipped. The levels count eighths.
template <class Format>
struct Ternary : Gridded<Format> {
  static constexpr auto& kGrid = kIq1Grid;
  static constexpr bool kFlipsWholeEntries = true;
  static constexpr uint64_t kLowLevels = 0x0901f9;
  static constexpr uint64_t kHighLevels = 0x07fff7;
  static constexpr float kScaleStep = 0.25f;
};

struct IQ1_S : Ternary<IQ1_S> {
  static constexpr auto kType = WeightType::kIQ1_S;
  struct Block {
    Half d;
    uint8_t entries[32];
    uint16_t groups[8];  ///< three more bits of four entries, the scale code, and one flip
  };
  GODWIT_HOST_DEVICE static int scale_code(const Block& block, int group) {
    return block.groups[group] >> 12 & 7;
  }
  GODWIT_HOST_DEVICE static int entry(const Block& block, int run) {
    return block.entries[run] | (block.groups[run / 4] >> run % 4 * 3 & 7) << 8;
  }
  GODWIT_HOST_DEVICE static int flips(const Block& block, int run) {
    return (block.groups[run / 4] >> 15) * 255;
  }
};

struct IQ1_M : Ternary<IQ1_M> {
  static constexpr auto kType = WeightType::kIQ1_M;
  static constexpr int kGroup = 16;
  struct Block {
    uint8_t entries[32];
    uint8_t high_bits[16];  ///< for each entry three more bits, and its flip
    uint16_t scales[4];     ///< four scale codes, and four bits of the unit
  };
  GODWIT_HOST_DEVICE static Half unit(const Block& block) {
    int bits = 0;
    for (int i = 0; i < 4; ++i) bits |= block.scales[i] >> 12 << 4 * i;
    return bits_as<Half>(static_cast<uint16_t>(bits));
  }
  GODWIT_HOST_DEVICE static int scale_code(const Block& block, int group) {
    return block.scales[group / 4] >> group % 4 * 3 & 7;
  }
  GODWIT_HOST_DEVICE static int entry(const Block& block, int run) {
    return block.entries[run] | (bit_field<4>(block.high_bits, run) & 7) << 8;
  }
  GODWIT_HOST_DEVICE static int flips(const Block& block, int run) {
    return (bit_field<4>(block.high_bits, run) >> 3) * 255;
  }
};

/// 8, 25 and 43, negative when flipped.
template <class Format>
struct ThreeMagnitudes : Gridded<Format> {
  static constexpr uint64_t kLowLevels = 0x2b1908;
  static constexpr uint64_t kHighLevels = 0xd5e7f8;
  static constexpr float kScaleStep = 0.25f;
};

struct IQ2_XXS : ThreeMagnitudes<IQ2_XXS> {
  static constexpr auto kType = WeightType::kIQ2_XXS;
  static constexpr auto& kGrid = kIq2XxsGrid;
  struct Block {
    Half d;
    struct {
      uint8_t entries[4];
      SignsAndScale rest;
    } groups[8];
  };
  GODWIT_HOST_DEVICE static int scale_code(const Block& block, int group) {
    return block.groups[group].rest.scale_code();
  }
  GODWIT_HOST_DEVICE static int entry(const Block& block, int run) {
    return block.groups[run / 4].entries[run % 4];
  }
  GODWIT_HOST_DEVICE static int flips(const Block& block, int run) {
    return block.groups[run / 4].rest.signs(run % 4);
  }
};

struct IQ2_XS : ThreeMagnitudes<IQ2_XS> {
  static constexpr auto kType = WeightType::kIQ2_XS;
  static constexpr auto& kGrid = kIq2XsGrid;
  static constexpr int kGroup = 16;
  struct Block {
    Half d;
    uint16_t runs[32];  ///< the entry, then seven signs
    uint8_t scales[8];
  };
  GODWIT_HOST_DEVICE static int scale_code(const Block& block, int group) {
    return bit_field<4>(block.scales, group);
  }
  GODWIT_HOST_DEVICE static int entry(const Block& block, int run) { return block.runs[run] & 511; }
  GODWIT_HOST_DEVICE static int flips(const Block& block, int run) {
    return even_signs(block.runs[run] >> 9);
  }
};

struct IQ2_S : ThreeMagnitudes<IQ2_S> {
  static constexpr auto kType = WeightType::kIQ2_S;
  static constexpr auto& kGrid = kIq2SGrid;
  static constexpr int kGroup = 16;
  struct Block {
    Half d;
    uint8_t entries[32];
    uint8_t signs[32];
    uint8_t high_bits[8];
    uint8_t scales[8];
  };
  GODWIT_HOST_DEVICE static int scale_code(const Block& block, int group) {
    return bit_field<4>(block.scales, group);
  }
  GODWIT_HOST_DEVICE static int entry(const Block& block, int run) {
    return block.entries[run] | bit_field<2>(block.high_bits, run) << 8;
  }
  GODWIT_HOST_DEVICE static int flips(const Block& block, int run) { return block.signs[run]; }
};

struct IQ3_XXS : Gridded<IQ3_XXS> {
  static constexpr auto kType = WeightType::kIQ3_XXS;
  static constexpr auto& kGrid = kIq3XxsGrid;
  static constexpr int kEntryWeights = 4;
  /// 4 12 20 28 36 44 52 62, negative when flipped.
  static constexpr uint64_t kLowLevels = 0x3e342c241c140c04;
  static constexpr uint64_t kHighLevels = 0xc2ccd4dce4ecf4fc;
  static constexpr float kScaleStep = 0.5f;
  struct Block {
    Half d;
    uint8_t entries[64];
    SignsAndScale groups[8];
  };
  GODWIT_HOST_DEVICE static int scale_code(const Block& block, int group) {
    return block.groups[group].scale_code();
  }
  GODWIT_HOST_DEVICE static int entry(const Block& block, int run) { return block.entries[run]; }
  GODWIT_HOST_DEVICE static int flips(const Block& block, int octet) {
    return block.groups[octet / 4].signs(octet % 4);
  }
};

struct IQ3_S : Gridded<IQ3_S> {
  static constexpr auto kType = WeightType::kIQ3_S;
  static constexpr auto& kGrid = kIq3SGrid;
  static constexpr int kEntryWeights = 4;
  /// The odd numbers up to 15, negative when flipped.
  static constexpr uint64_t kLowLevels = 0x0f0d0b0907050301;
  static constexpr uint64_t kHighLevels = 0xf1f3f5f7f9fbfdff;
  static constexpr float kScaleStep = 2;
  struct Block {
    Half d;
    uint8_t entries[64];
    uint8_t high_bits[8];
    uint8_t signs[32];
    uint8_t scales[4];
  };
  GODWIT_HOST_DEVICE static int scale_code(const Block& block, int group) {
    return bit_field<4>(block.scales, group);
  }
  GODWIT_HOST_DEVICE static int entry(const Block& block, int run) {
    return block.entries[run] | bit_field<1>(block.high_bits, run) << 8;
  }
  GODWIT_HOST_DEVICE static int flips(const Block& block, int octet) { return block.signs[octet]; }
};

}  // namespace godwit::format
