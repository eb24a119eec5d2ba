// The layout of weights. A panel holds a pair of vectors of output features for each input feature in turn, so a
// product reads it as one stream. In a gated matrix the two are a vector of gates and the vector that they gate.
#pragma once

#include "vec.h"

namespace vlm {

constexpr Int kPanelWidth = kPair;

inline Int outputs_per_panel(const Matrix& matrix) { return matrix.gated ? kLanes : kPanelWidth; }
inline Int panel_count(const Matrix& matrix) { return ceil_div(matrix.out_features, outputs_per_panel(matrix)); }

template <class W>
W* panel_at(const Matrix& matrix, Int panel) {
  return static_cast<W*>(matrix.data) + panel * matrix.in_features * kPanelWidth;
}

}  // namespace vlm
