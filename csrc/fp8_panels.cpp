// Writing FP8 codes into panels unchanged, and reading rows back.
#include "panels.h"

namespace vlm {
namespace {

constexpr int kSide = 16;
using Codes = uint8_t __attribute__((vector_size(kSide)));

// Four perfect shuffles transpose a square of sixteen.
VLM_INLINE void transpose(Codes* square) {
  VLM_UNROLL for (int round = 0; round < 4; ++round) {
    Codes next[kSide];
    VLM_UNROLL for (int i = 0; i < kSide / 2; ++i) {
      const Codes a = square[i], b = square[i + kSide / 2];
      next[2 * i] = __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      next[2 * i + 1] = __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
    VLM_UNROLL for (int i = 0; i < kSide; ++i) square[i] = next[i];
  }
}

}  // namespace

void pack_fp8_panel(const Pack& op, Int panel) {
  constexpr Int kRows = std::min<Int>(kSide, kPanelWidth);
  const Int width = op.matrix.in_features, stride = op.column_stride;
  Codes nan{};
  for (Int lane = 0; lane < kPanelWidth; lane += kRows) {
    const uint8_t* rows[kSide] = {};
    for (Int i = 0; i < kRows; ++i) {
      const Int row = source_row(op.matrix, panel, lane + i);
      if (row >= 0) rows[i] = static_cast<const uint8_t*>(op.source) + row * op.row_stride;
    }
    Fp8* to = panel_at<Fp8>(op.matrix, panel) + lane;
    const auto move = [&](Int first, Int columns, auto fetch) {
      Codes square[kSide];
      VLM_UNROLL for (int i = 0; i < kSide; ++i) {
        square[i] = rows[i] ? fetch(rows[i] + first * stride) : Codes{};
        nan |= Codes((square[i] & 0x7F) == 0x7F);
      }
      transpose(square);
      for (Int k = 0; k < columns; ++k) std::memcpy(to + (first + k) * kPanelWidth, square + k, kRows);
    };
    Int first = 0;
    for (; stride == 1 && first + kSide <= width; first += kSide)
      move(first, kSide, [](const uint8_t* from) { return prefetch(from, 4 * kCacheLine), read<Codes>(from); });
    for (; first < width; first += kSide) {
      const Int columns = std::min<Int>(kSide, width - first);
      move(first, columns, [&](const uint8_t* from) {
        uint8_t codes[kSide] = {};
        for (Int k = 0; k < columns; ++k) codes[k] = from[k * stride];
        return read<Codes>(codes);
      });
    }
  }
  for (int i = 0; i < kSide; ++i)
    if (nan[i]) __atomic_store_n(op.found_nan, 1, __ATOMIC_RELAXED);
}

void unpack_fp8_row(const Matrix& matrix, Int row, float* out) {
  const Int lane = row % kPanelWidth;
  const Fp8* panel = panel_at<Fp8>(matrix, row / kPanelWidth);
  const float* scales = group_scales(matrix, row / kPanelWidth) + lane;
  for (Int k = 0; k < matrix.in_features; ++k) {
    Vec pair[2];
    ThroughFloat16::load(panel + k * kPanelWidth, pair);
    ThroughFloat16::restore(pair);
    const Int group = matrix.group_size ? (k + matrix.group_offset) / matrix.group_size : 0;
    out[k] = pair[lane / kLanes][lane % kLanes] * scales[group * kPanelWidth];
  }
}

}  // namespace vlm
