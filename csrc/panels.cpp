// Writing a matrix into panels, and reading its rows back.
#include "panels.h"

#include "int4.h"
#include "int8.h"
#include "ops.h"

namespace vlm {
namespace {

template <class Source, class W>
void pack_floats(const Pack& op, Int panel) {
  constexpr Int kColumns = 64, kFeatures = Product<W>::kFeatures;  // each row is read in whole cache lines
  const Matrix& matrix = op.matrix;
  const Source* source = static_cast<const Source*>(op.source);
  const Int padded = panel_steps<W>(matrix) * kFeatures;
  for (Int first = 0; first < padded; first += kColumns) {
    Source gathered[kColumns][kPanelWidth] = {};
    const Int columns = std::min(kColumns, matrix.in_features - first);
    for (Int i = 0; i < kPanelWidth; ++i) {
      const Int row = source_row(matrix, panel, i);
      if (row < 0) continue;
      for (Int k = 0; k < columns; ++k) gathered[k][i] = source[row * op.row_stride + (first + k) * op.column_stride];
    }
    for (Int k = 0; k < std::min(kColumns, padded - first); k += kFeatures) {
      W* to = panel_at<W>(matrix, panel) + (first + k) / kFeatures * kPanelWidth;
      const Vec pair[] = {load(gathered[k]), load(gathered[k] + kLanes)};
      if constexpr (kDotProduct<W>) {
        for (int v = 0; v < 2; ++v)
          write(to + v * kLanes, interleave_rounded(pair[v], load(gathered[k + 1] + v * kLanes)));
      } else {
        store_pair(to, pair);
      }
    }
  }
}

// Rotates and rounds floats, or else copies integers that are given as floats.
template <class Source>
void pack_int8(const Pack& op, Int panel) {
  const Matrix& matrix = op.matrix;
  const Int width = matrix.in_features, steps = panel_steps<Int8x4>(matrix);
  float* floats = scratch(4 * steps);
  for (Int lane = 0; lane < kPanelWidth; ++lane) {
    const Int row = source_row(matrix, panel, lane), available = row < 0 ? 0 : width;
    const Source* source = static_cast<const Source*>(op.source) + std::max<Int>(row, 0) * op.row_stride;
    const float scale = measure_row<false>(width, matrix.rotated, floats, [&](Int k) {
      if (op.column_stride == 1 && k + kLanes <= available) return load(source + k);
      Source some[kLanes] = {};
      for (Int i = 0; i < std::min(kLanes, available - k); ++i) some[i] = source[(k + i) * op.column_stride];
      return load(some);
    });
    if (matrix.rotated) group_scales(matrix, panel)[lane] = scale;
    Int8x4* to = panel_at<Int8x4>(matrix, panel) + lane;
    for (Int step = 0; step < steps; step += kLanes) {
      const Bits quads = Bits(to_int8<kWeightOffset>(floats + 4 * step, matrix.rotated ? 1 / scale : 1));
      for (Int i = 0; i < kLanes; ++i) to[(step + i) * kPanelWidth] = Int8x4(quads[i]);
    }
  }
}

// Copies codes unchanged, a square at a time.
template <class W>
void pack_fp8(const Pack& op, Int panel) {
  using Codes = uint8_t __attribute__((vector_size(16)));
  typedef std::underlying_type_t<W> Line __attribute__((vector_size(16)));
  constexpr Int kSide = 16 / sizeof(W), kRows = std::min(kSide, kPanelWidth);
  const Int width = op.matrix.in_features, steps = panel_steps<W>(op.matrix), stride = op.column_stride;
  Codes nan{};
  for (Int lane = 0; lane < kPanelWidth; lane += kRows) {
    const uint8_t* rows[kSide] = {};
    for (Int i = 0; i < kRows; ++i) {
      const Int row = source_row(op.matrix, panel, lane + i);
      if (row >= 0) rows[i] = static_cast<const uint8_t*>(op.source) + row * op.row_stride;
    }
    W* to = panel_at<W>(op.matrix, panel) + lane;
    const auto move = [&](Int step, auto fetch) {
      Line square[kSide];
      VLM_UNROLL for (int i = 0; i < kSide; ++i) {
        square[i] = rows[i] ? Line(fetch(rows[i], step * sizeof(W))) : Line{};
        nan |= Codes((Codes(square[i]) & 0x7F) == 0x7F);
      }
      transpose(square);
      for (Int k = 0; k < std::min(kSide, steps - step); ++k)
        std::memcpy(to + (step + k) * kPanelWidth, square + k, kRows * sizeof(W));
    };
    Int step = 0;
    for (; stride == 1 && Int((step + kSide) * sizeof(W)) <= width; step += kSide)
      move(step, [](const uint8_t* row, Int at) { return prefetch(row + at, 4 * kCacheLine), read<Codes>(row + at); });
    for (; step < steps; step += kSide) {
      move(step, [&](const uint8_t* row, Int at) {
        uint8_t codes[16] = {};
        for (Int k = 0; k < std::min<Int>(16, width - at); ++k) codes[k] = row[(at + k) * stride];
        return read<Codes>(codes);
      });
    }
  }
  for (int i = 0; i < 16; ++i)
    if (nan[i]) __atomic_store_n(op.found_nan, 1, __ATOMIC_RELAXED);
}

void unpack_int8(const Matrix& matrix, Int row, float* out) {
  const Int8x4* from = panel_at<Int8x4>(matrix, row / kPanelWidth) + row % kPanelWidth;
  for (Int k = 0; k < matrix.in_features; k += kBlockFeatures) {
    Block block;
    for (int v = 0; v < kBlockVectors; v += 4) {
      Bits quads{};
      for (int i = 0; i < kLanes; ++i, from += kPanelWidth) quads[i] = uint32_t(*from) ^ kWeightOffset * 0x01010101u;
      for (int i = 0; i < 4; ++i) block[v + i] = __builtin_convertvector(Ints(quads << (24 - 8 * i)) >> 24, Vec);
    }
    if (matrix.rotated) butterflies(block), flip_and_scale(block);
    for (int v = 0; v < kBlockVectors; ++v)
      store(out + k + v * kLanes, block[v] * matrix.scales[row], matrix.in_features - k - v * kLanes);
  }
}

template <class W>
void unpack_floats(const Matrix& matrix, Int row, float* out) {
  const Int panel = row / kPanelWidth, lane = row % kPanelWidth;
  for (Int k = 0; k < matrix.in_features; ++k) {
    const W* step = panel_at<W>(matrix, panel) + k / Product<W>::kFeatures * kPanelWidth;
    typename Product<W>::Operand pair[2];
    if constexpr (kFp8Weights<W>) {
      using Decoder = std::conditional_t<kDotProduct<W>, ToBFloat16, ThroughFloat16>;
      Decoder::load(step, pair);
      if constexpr (!kDotProduct<W>) Decoder::restore(pair);
    } else {
      load_pair(step, pair);
    }
    if constexpr (kDotProduct<W>) {
      write(out + k, pair[lane / kLanes][lane % kLanes] >> k % 2 * 16 << 16);
    } else {
      out[k] = pair[lane / kLanes][lane % kLanes];
    }
    if constexpr (kFp8Weights<W>) {
      const Int group = matrix.group_size ? (k + matrix.group_offset) / matrix.group_size : 0;
      out[k] *= group_scales(matrix, panel)[group * kPanelWidth + lane];
    }
  }
}

}  // namespace

void run(const Pack& op, Worker& worker) {
  if (op.matrix.format == Format::int4x4) worker.share(panel_count(op.matrix), 4, [&](Int i) { pack_int4(op, i); });
  with_weights(op.matrix.format, [&]<class W>(W) {
    worker.share(panel_count(op.matrix), 16, [&](Int panel) {
      if constexpr (kFp8Weights<W>) {
        pack_fp8<W>(op, panel);
      } else {
        with_format(op.format, [&]<class Source>(Source) {
          if constexpr (kInteger<W>) {
            pack_int8<Source>(op, panel);
          } else {
            pack_floats<Source, W>(op, panel);
          }
        });
      }
    });
  });
}

const char* check(const Lookup& op) {
  const auto inside = [&](Int row) { return 0 <= row && row < op.matrix.out_features; };
  return std::all_of(op.rows, op.rows + op.count, inside) ? nullptr : "a row to look up is outside the matrix";
}

void run(const Lookup& op, Worker& worker) {
  if (op.matrix.format == Format::int4x4)
    worker.share(op.count, 4, [&](Int i) { unpack_int4(op.matrix, op.rows[i], op.out + i * op.matrix.in_features); });
  with_weights(op.matrix.format, [&]<class W>(W) {
    worker.share(op.count, 4, [&](Int i) {
      float* out = op.out + i * op.matrix.in_features;
      if constexpr (kInteger<W>) {
        unpack_int8(op.matrix, op.rows[i], out);
      } else {
        unpack_floats<W>(op.matrix, op.rows[i], out);
      }
    });
  });
}

}  // namespace vlm
