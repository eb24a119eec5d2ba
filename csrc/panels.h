// The layout of weights. A panel holds two vectors of output features for each input feature in turn, so a product
// reads it as one stream. In a gated matrix the two are a vector of gates and the vector that they gate.
#pragma once

#include "vec.h"

namespace vlm {

constexpr Int kPanelWidth = 2 * kLanes;

inline Int outputs_per_panel(const Matrix& matrix) { return matrix.gated ? kLanes : kPanelWidth; }
inline Int panel_count(const Matrix& matrix) { return ceil_div(matrix.out_features, outputs_per_panel(matrix)); }

template <class W>
W* panel_at(const Matrix& matrix, Int panel) {
  return static_cast<W*>(matrix.data) + panel * matrix.in_features * kPanelWidth;
}

template <class W>
VLM_INLINE void load_pair(const W* from, Vec* pair) {
  pair[0] = load(from);
  pair[1] = load(from + kLanes);
}

template <class W>
VLM_INLINE void store_pair(W* to, const Vec* pair) {
  store(to, pair[0]);
  store(to + kLanes, pair[1]);
}

// The two bfloat16 vectors are interleaved, so that one shift and one mask widen both.
VLM_INLINE void load_pair(const BFloat16* from, Vec* pair) {
  const Bits both = read<Bits>(from);
  pair[0] = Vec(both << 16);
  pair[1] = Vec(both & 0xFFFF0000);
}

VLM_INLINE void store_pair(BFloat16* to, const Vec* pair) {
  write(to, to_bfloat16(pair[0]) | to_bfloat16(pair[1]) << 16);
}

}  // namespace vlm
