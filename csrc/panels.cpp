// Writing a matrix into panels, and reading its rows back.
#include "panels.h"

#include "ops.h"

namespace vlm {
namespace {

// Writes one step of a panel from the input features at `from`, of which `available` exist.
template <class W>
void pack_step(const Matrix& matrix, Int panel, Int step, const auto* from, Int available) {
  W* to = panel_at<W>(matrix, panel) + step * kPanelWidth;
  if constexpr (kDotProduct<W>) {
    for (Int i = 0; i < kPanelWidth; i += kLanes) {
      const Vec first = load(from + i), second = available > 1 ? load(from + kPanelWidth + i) : Vec{};
      if constexpr (kScaled<W>) {
        const Vec scales = load(matrix.scales + panel * kPanelWidth + i);
        store(to + i, first / scales, second / scales);
      } else {
        store(to + i, first, second);
      }
    }
  } else {
    const Vec pair[] = {load(from), load(from + kLanes)};
    store_pair(to, pair);
  }
}

template <class Source, class W>
void pack_panel(const Pack& op, Int panel) {
  constexpr Int kColumns = 64;  // gathered at a time, so that each row is read in whole cache lines
  const Matrix& matrix = op.matrix;
  const Source* source = static_cast<const Source*>(op.source);
  Source gathered[kColumns][kPanelWidth] = {};
  for (Int first = 0; first < matrix.in_features; first += kColumns) {
    const Int columns = std::min(kColumns, matrix.in_features - first);
    for (Int i = 0; i < kPanelWidth; ++i) {
      const Int row = source_row(matrix, panel, i);
      if (row < 0) continue;
      for (Int k = 0; k < columns; ++k) gathered[k][i] = source[row * op.row_stride + (first + k) * op.column_stride];
    }
    for (Int k = 0; k < columns; k += Product<W>::kFeatures) {
      pack_step<W>(matrix, panel, (first + k) / Product<W>::kFeatures, gathered[k], columns - k);
    }
  }
}

template <class W>
void unpack_row(const Matrix& matrix, Int row, float* out) {
  const W* panel = panel_at<W>(matrix, row / kPanelWidth);
  for (Int k = 0; k < matrix.in_features; ++k) {
    if constexpr (kDotProduct<W>) {
      out[k] = element(read<W>(panel + k / 2 * kPanelWidth + row % kPanelWidth), k % 2);
      if constexpr (kScaled<W>) out[k] *= matrix.scales[row];
    } else {
      Vec pair[2];
      load_pair(panel + k * kPanelWidth, pair);
      out[k] = pair[row % kPanelWidth / kLanes][row % kLanes];
    }
  }
}

}  // namespace

void run(const Pack& op, Worker& worker) {
  if (op.format == Format::fp8)
    return worker.share(panel_count(op.matrix), 16, [&](Int panel) { pack_fp8_panel(op, panel); });
  with_format(op.format, [&]<class Source>(Source) {
    with_weights(op.matrix.format, [&]<class W>(W) {
      worker.share(panel_count(op.matrix), 16, [&](Int panel) { pack_panel<Source, W>(op, panel); });
    });
  });
}

const char* check(const Lookup& op) {
  const auto inside = [&](Int row) { return 0 <= row && row < op.matrix.out_features; };
  return std::all_of(op.rows, op.rows + op.count, inside) ? nullptr : "a row to look up is outside the matrix";
}

void run(const Lookup& op, Worker& worker) {
  const auto out = [&](Int i) { return op.out + i * op.matrix.in_features; };
  if (op.matrix.format == Format::fp8)
    return worker.share(op.count, 4, [&](Int i) { unpack_fp8_row(op.matrix, op.rows[i], out(i)); });
  with_weights(op.matrix.format, [&]<class W>(W) {
    worker.share(op.count, 4, [&](Int i) { unpack_row<W>(op.matrix, op.rows[i], out(i)); });
  });
}

}  // namespace vlm
