// The rows of a product's input, in the type that its weights are multiplied by.
#pragma once

#include "int8.h"
#include "panels.h"
#include "team.h"

namespace vlm {

// What turns an integer row's sums into floats.
struct RowScale {
  int32_t excess;  // that kWeightOffset adds to each sum
  float scale;

  VLM_INLINE Vec operator()(Ints sums) const { return __builtin_convertvector(Ints(Bits(sums) - excess), Vec) * scale; }
};

// Rows lie `stride` apart. For AMX, rounded rows are cut into whole tiles instead, and each sixteen rows' tiles are
// one stream.
template <class W>
struct Inputs {
  static constexpr bool kTiled = kAmx && kDotProduct<W>;

  const typename Product<W>::Input* data;
  Int stride;
  const RowScale* scales = nullptr;  // of integer rows

  VLM_INLINE Int offset(Int row, Int step) const {
    if constexpr (!kTiled) return row * stride + step;
    const Int in_tile = row % kAmxRows * kAmxSteps + step % kAmxSteps;
    return row / kAmxRows * kAmxRows * stride + step / kAmxSteps * kAmxSteps * kAmxRows + in_tile;
  }
};

// The room, in floats, for rounded rows and then their scales.
template <class W>
Int rounded_floats(const Matrix& matrix, Int rows) {
  return kDotProduct<W> ? round_up(rows, kAmxRows) * (panel_steps<W>(matrix) + 2) : 0;
}

// Calls emit(step, vector) along a row that is rounded for weights of type W.
template <class W>
VLM_INLINE RowScale round_row(const Matrix& matrix, const float* x, auto emit) {
  const Int width = matrix.in_features, steps = panel_steps<W>(matrix);
  const auto features = [&](Int k) { return prefetch(x + k, 2048), load(x + k, width - k); };
  if constexpr (kInteger<W>) {
    float* floats = scratch(4 * steps);
    const float scale = measure_row<kPairsSaturate>(width, matrix.rotated, floats, features), inverse = 1 / scale;
    Ints excess{};
    for (Int step = 0; step < steps; step += kLanes) {
      const Bytes quads = to_int8<0>(floats + 4 * step, inverse);
      excess = fma(quads, Bytes{} + int8_t(kWeightOffset), excess);
      emit(step, quads);
    }
    uint32_t total = 0;
    for (int i = 0; i < kLanes; ++i) total += excess[i];
    return {int32_t(total), scale};
  } else {
    for (Int step = 0; step < steps; step += kLanes)
      emit(step, join_rounded(features(2 * step), features(2 * step + kLanes)));
    return {};
  }
}

// Every thread calls this. Rounded rows are left in the team's workspace.
template <class W>
Inputs<W> prepare(const Linear& op, Worker& worker) {
  if constexpr (kDotProduct<W>) {
    const Int steps = panel_steps<W>(op.matrix);
    auto* rounded = reinterpret_cast<typename Product<W>::Input*>(worker.team.workspace);
    auto* scales = reinterpret_cast<RowScale*>(rounded + round_up(op.rows, kAmxRows) * steps);
    const Inputs<W> inputs{rounded, steps, scales};
    worker.share(op.rows, op.rows > 64 ? kAmxRows : 4, [&](Int row) {
      auto* to = rounded + inputs.offset(row, 0);
      scales[row] = round_row<W>(op.matrix, op.x + row * op.matrix.in_features,
                                 [&](Int step, auto vector) { write(to + inputs.offset(0, step), vector); });
    });
    return inputs;
  } else {
    return {op.x, op.matrix.in_features};
  }
}

}  // namespace vlm
