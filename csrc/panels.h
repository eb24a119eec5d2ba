// The layout of weights. A panel holds a pair of vectors of output features for each input feature in turn, so a
// product reads it as one stream. In a gated matrix the two are a vector of gates and the vector that they gate.
// In a format of twins, each step of the stream holds two input features.
#pragma once

#include "twins.h"

namespace vlm {

constexpr Int kPanelWidth = kPair;

// What weights of type W are multiplied by, widened to and summed in, and how many input features one of them holds.
template <class W>
struct Product {
  using Input = float;
  using Operand = Vec;
  using Sum = Vec;
  static constexpr Int kFeatures = 1;
};

template <>
struct Product<Int8Twins> {
  using Input = Int16Twins;
  using Operand = Shorts;
  using Sum = Ints;
  static constexpr Int kFeatures = 2;
};

template <>
struct Product<BFloat16Twins> {
  using Input = BFloat16Twins;
  using Operand = Bits;
  using Sum = Vec;
  static constexpr Int kFeatures = 2;
};

template <class W>
constexpr bool kTwins = Product<W>::kFeatures == 2;
template <class W>
constexpr bool kScaled = std::is_same_v<W, Int8Twins>;

// As `with_format`, for the formats that a matrix may have.
void with_weights(Format format, auto body) {
  with_format(format, body);
  if (format == Format::int8_twins) body(Int8Twins{});
#ifdef VLM_BFLOAT16_TWINS
  if (format == Format::bfloat16_twins) body(BFloat16Twins{});
#endif
}

inline Int outputs_per_panel(const Matrix& matrix) { return matrix.gated ? kLanes : kPanelWidth; }
inline Int panel_count(const Matrix& matrix) { return ceil_div(matrix.out_features, outputs_per_panel(matrix)); }

template <class W>
Int panel_steps(const Matrix& matrix) {
  return ceil_div(matrix.in_features, Product<W>::kFeatures);
}

template <class W>
W* panel_at(const Matrix& matrix, Int panel) {
  return static_cast<W*>(matrix.data) + panel * panel_steps<W>(matrix) * kPanelWidth;
}

}  // namespace vlm
