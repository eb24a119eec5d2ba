// What the matrix products of all formats share.
#pragma once

#include "functions.h"
#include "panels.h"
#include "team.h"
#include "tile.h"

namespace vlm {

struct Range {
  Int first, end;

  Int size() const { return end - first; }
  Range part(Int index, Int parts) const {
    return {first + size() * index / parts, first + size() * (index + 1) / parts};
  }
};

// Applies bias, activation, gate and residual. `sums` has a pair of vectors for each row.
inline void epilogue(const Linear& op, const Vec* sums, const float* row_scales, Range rows, Int panel) {
  const Int width = op.matrix.out_features, column = panel * outputs_per_panel(op.matrix), left = width - column;
  const Activation activation = op.activation;
  const bool gated = op.matrix.gated;
  const float* residual = op.residual;
  float* out = op.out;
  const auto emit = [&](Int at, Vec y, Int available) {
    store(out + at, residual ? y + load(residual + at, available) : y, available);
  };
  Vec bias[2] = {}, scales[2] = {};
  if (row_scales) load_pair(op.matrix.scales + panel * kPanelWidth, scales);
  if (op.bias) load_pair(op.bias + panel * kPanelWidth, bias);

  for (Int row = rows.first; row < rows.end; ++row, sums += 2) {
    const Int at = row * width + column;
    const auto biased = [&](int v) { return (row_scales ? sums[v] * scales[v] * row_scales[row] : sums[v]) + bias[v]; };
    const Vec first = activate(biased(0), activation), second = biased(1);
    emit(at, gated ? first * second : first, left);
    if (!gated && left > kLanes) emit(at + kLanes, activate(second, activation), left - kLanes);
  }
}

// One task of a product with an FP8 matrix.
void multiply_fp8(const Linear& op, Range rows, Range panels);

}  // namespace vlm
