// The layout of weights. A panel holds a pair of vectors of output features for each input feature in turn, so a
// product reads it as one stream. In a gated matrix the two are a vector of gates and the vector that they gate.
// In an x2 or x4 format each step of the stream holds that many input features, and zeros pad it to whole AMX tiles.
#pragma once

#include "amx.h"
#include "fp8.h"

namespace vlm {

constexpr Int kPanelWidth = kPair;
template <class W>
constexpr Int kStepBytes = kPanelWidth * sizeof(W);

// What weights of type W are multiplied by, widened to and summed in, and how many input features one of them holds.
template <class W>
struct Product {
  using Input = float;
  using Operand = Vec;
  using Sum = Vec;
  static constexpr Int kFeatures = 1;
};

template <>
struct Product<Int8x4> {
  using Input = Int8x4;
  using Operand = Bytes;
  using Sum = Ints;
  static constexpr Int kFeatures = 4;
};

template <>
struct Product<BFloat16x2> {
  using Input = BFloat16x2;
  using Operand = Bits;
  using Sum = Vec;
  static constexpr Int kFeatures = 2;
};

template <>
struct Product<Fp8x2> : Product<BFloat16x2> {};

template <class W>
constexpr bool kDotProduct = Product<W>::kFeatures > 1;
template <class W>
constexpr bool kInteger = std::is_same_v<W, Int8x4>;
template <class W>
constexpr bool kFp8Weights = std::is_same_v<W, Fp8> || std::is_same_v<W, Fp8x2>;

// As `with_format`, for the formats that a matrix may have.
void with_weights(Format format, auto body) {
  with_format(format, body);
  if (format == Format::int8x4) body(Int8x4{});
  if (format == Format::fp8) body(Fp8{});
#ifdef VLM_BFLOAT16_DOT
  if (format == Format::bfloat16x2) body(BFloat16x2{});
  if (format == Format::fp8x2) body(Fp8x2{});
#endif
}

inline Int outputs_per_panel(const Matrix& matrix) { return matrix.gated ? kLanes : kPanelWidth; }
inline Int panel_count(const Matrix& matrix) { return ceil_div(matrix.out_features, outputs_per_panel(matrix)); }

template <class W>
Int panel_steps(const Matrix& matrix) {
  return round_up(ceil_div(matrix.in_features, Product<W>::kFeatures), kDotProduct<W> ? kAmxSteps : 1);
}

template <class W>
W* panel_at(const Matrix& matrix, Int panel) {
  return static_cast<W*>(matrix.data) + panel * panel_steps<W>(matrix) * kPanelWidth;
}

// The row of the unpacked matrix that a panel holds in one of its lanes, or -1 for padding.
inline Int source_row(const Matrix& matrix, Int panel, Int lane) {
  const Int output = panel * outputs_per_panel(matrix) + (matrix.gated ? lane % kLanes : lane);
  if (output >= matrix.out_features) return -1;
  return matrix.gated && lane >= kLanes ? matrix.out_features + output : output;
}

// A quantized panel's scales: a pair of vectors for each group in turn.
inline float* group_scales(const Matrix& matrix, Int panel) {
  const Int groups = matrix.group_size ? ceil_div(matrix.in_features + matrix.group_offset, matrix.group_size) : 1;
  return matrix.scales + panel * groups * kPanelWidth;
}

// Calls body(part, group) for each part of `steps` that shares its scales. In an x2 format, groups are whole tiles.
template <class W>
VLM_INLINE void each_group(const Matrix& matrix, Range steps, auto body) {
  const Int size = matrix.group_size / Product<W>::kFeatures, offset = matrix.group_offset / Product<W>::kFeatures;
  for (Int first = steps.first, group = size ? (first + offset) / size : 0; first < steps.end; ++group) {
    const Int end = size ? std::min(steps.end, (group + 1) * size - offset) : steps.end;
    body(Range{std::exchange(first, end), end}, group);
  }
}

}  // namespace vlm
