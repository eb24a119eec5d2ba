// Rounding a row of weights or inputs to 8-bit integers, with one scale.
//
// A few large features would take up the whole range. So each block of 64 is first multiplied by an orthogonal
// (Hadamard) matrix, which spreads them over the block. A product is unchanged if both its sides are rotated.
#pragma once

#include <bit>

#include "dot.h"

namespace vlm {

constexpr Int kBlockFeatures = 64;
constexpr int kBlockVectors = kBlockFeatures / kLanes;
using Block = Vec[kBlockVectors];

// The transform's own scale, with signs that keep it from gathering a block's mean into one feature.
VLM_INLINE void flip_and_scale(Block& block) {
  static constexpr auto kFactors = [] {
    struct {
      float at[kBlockFeatures];
    } factors{};
    for (unsigned i = 0; i < kBlockFeatures; ++i) factors.at[i] = std::popcount(i & i >> 3) % 2 ? -0.125f : 0.125f;
    return factors;
  }();
  VLM_UNROLL for (int v = 0; v < kBlockVectors; ++v) block[v] *= load(kFactors.at + v * kLanes);
}

// The Walsh-Hadamard transform: sums and differences of features 1, 2, 4 and so on apart.
template <int Apart = 1>
VLM_INLINE void butterflies(Block& block) {
  VLM_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
    if constexpr (Apart < kLanes) {
      const Vec signs = lane_numbers() & Apart ? splat(-1) : splat(1);
      block[v] = fma(block[v], signs, shuffle<[](int lane) { return lane ^ Apart; }>(block[v], block[v]));
    } else if (!(v & Apart / kLanes)) {
      const Vec a = block[v], b = block[v + Apart / kLanes];
      block[v] = a + b, block[v + Apart / kLanes] = a - b;
    }
  }
  if constexpr (2 * Apart < kBlockFeatures) butterflies<2 * Apart>(block);
}

// The largest magnitude in whole vectors, or NaN if one is not finite.
VLM_INLINE float largest_size(const float* x, Int count) {
  Vec largest{};
  for (Int i = 0; i < count; i += kLanes) largest = max(largest, min(abs(load(x + i)), splat(kInfinity)));
  const float size = max(largest);
  return size + size * 0;
}

// Rotates a row, if asked, into whole blocks at `to`. Returns the scale that brings it into range, or NaN if the row
// is not finite. With `LimitPairs`, the sum of two features that will be neighbours is in range too.
template <bool LimitPairs>
float measure_row(Int width, bool rotate, float* to, auto load_features) {
  Vec largest{}, broken{};
  for (Int k = 0; k < width; k += kBlockFeatures) {
    Block block;
    VLM_UNROLL for (int v = 0; v < kBlockVectors; ++v) block[v] = load_features(k + v * kLanes);
    if (rotate) flip_and_scale(block), butterflies(block);
    VLM_UNROLL for (int v = 0; v < kBlockVectors; v += 2) {
      Vec size = max(abs(block[v]), abs(block[v + 1]));
      const Vec both = block[v] + block[v + 1];
      if constexpr (LimitPairs) size = max(size, abs(both));
      largest = max(largest, size);
      broken = fma(both, Vec{}, broken);
      store_pair(to + k + v * kLanes, block + v);
    }
  }
  return std::max(max(largest) / 127, std::numeric_limits<float>::min()) + sum(broken);
}

constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest even integer in the low bits

// Rounds four vectors to the nearest even integers, into the four bytes of each lane, with `Offset` added to each.
// The order of features within a block is free, as both sides of a product take the same.
template <int Offset>
VLM_INLINE Bytes to_int8(const float* from, float factor) {
  Bits bytes{};
  VLM_UNROLL for (int v = 0; v < 4; ++v) {
    bytes |= (Bits(fma(load(from + v * kLanes), splat(factor), splat(kRounder + 128))) & 0xFF) << 8 * v;
  }
  return Bytes(bytes ^ (128 - Offset) * 0x01010101u);
}

}  // namespace vlm
