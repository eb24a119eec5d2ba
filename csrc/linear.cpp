// Matrix products over panels, with bias, activation, gate and residual applied as each tile is finished.
#include "functions.h"
#include "ops.h"
#include "panels.h"
#include "tile.h"

namespace vlm {
namespace {

// A block of input rows should stay in the L2 cache while the panels stream past it, but be tall enough that
// they stream slowly.
constexpr Int kBlockBytes = 256 << 10;
constexpr Int kFewestBlockRows = 48;

struct Range {
  Int first, end;

  Int size() const { return end - first; }
  Range part(Int index, Int parts) const {
    return {first + size() * index / parts, first + size() * (index + 1) / parts};
  }
};

// Weights for a tile to prefetch while it works, `step` bytes further each time.
struct Lookahead {
  const void* base;
  Int offset, step;
};

// `sums` is [rows][2 * panels].
void finish(const Linear& op, const Vec* sums, Range rows, Range panels) {
  const Int width = op.matrix.out_features;
  for (Int row = rows.first; row < rows.end; ++row) {
    const auto emit = [&](Int column, Vec y) {
      const Int at = row * width + column;
      if (column >= width) return;
      if (op.residual) y += load(op.residual + at, width - column);
      store(op.out + at, y, width - column);
    };
    for (Int panel = panels.first; panel < panels.end; ++panel, sums += 2) {
      Vec first = sums[0], second = sums[1];
      if (op.bias) {
        first += load(op.bias + panel * kPanelWidth);
        second += load(op.bias + panel * kPanelWidth + kLanes);
      }
      if (op.matrix.gated) {
        emit(panel * kLanes, activate(first, op.activation) * second);
      } else {
        emit(panel * kPanelWidth, activate(first, op.activation));
        emit(panel * kPanelWidth + kLanes, activate(second, op.activation));
      }
    }
  }
}

template <class W, int Rows, int Panels>
[[gnu::noinline]] void multiply_tile(const Linear& op, Int row, Int panel, Lookahead ahead) {
  constexpr int kSteps = 4, kLines = kSteps * Panels * kPanelWidth * sizeof(W) / kCacheLine;
  const Int depth = op.matrix.in_features;
  const float* x = op.x + row * depth;
  const W* weights = panel_at<W>(op.matrix, panel);

  for (Int r = row; r < row + Rows; ++r) {
    const Int at = r * op.matrix.out_features + panel * outputs_per_panel(op.matrix);
    prefetch(op.out + at);
    if (op.residual) prefetch(op.residual + at);
  }

  Tile<Rows, 2 * Panels> tile{};
  const auto step = [&](Int k) {
    Vec vectors[2 * Panels];
    VLM_UNROLL for (int p = 0; p < Panels; ++p) load_pair(weights + (p * depth + k) * kPanelWidth, vectors + 2 * p);
    tile.add(x + k, depth, vectors);
  };
  Int k = 0;
  for (; k + kSteps <= depth; k += kSteps) {
    VLM_UNROLL for (int i = 0; i < kLines; ++i, ahead.offset += ahead.step) prefetch(ahead.base, ahead.offset);
    VLM_UNROLL for (int i = 0; i < kSteps; ++i) step(k + i);
  }
  for (; k < depth; ++k) step(k);

  Vec sums[Rows * 2 * Panels];
  tile.each([&](Vec sum, int r, int v) { sums[r * 2 * Panels + v] = sum; });
  finish(op, sums, {row, row + Rows}, {panel, panel + Panels});
}

// The tiles that pass over some panels each prefetch a share of the next ones, so memory is read at an even pace.
template <class W, int MostRows, int MostPanels>
void multiply_block(const Linear& op, Range rows, Range panels) {
  const Int passes = ceil_div(rows.size(), MostRows);
  in_pieces<MostPanels>(panels.size(), [&](Int first_panel, auto width) {
    const Int panel = panels.first + first_panel, bytes = width * op.matrix.in_features * kPanelWidth * sizeof(W);
    Lookahead ahead{panel_at<W>(op.matrix, panel + width), 0, ceil_div(kCacheLine, passes)};
    const Int share = bytes / passes;
    in_pieces<MostRows>(rows.size(), [&](Int first_row, auto height) {
      multiply_tile<W, height.value, decltype(width)::value>(op, rows.first + first_row, panel, ahead);
      ahead.offset += share;
    });
  });
}

}  // namespace

void run(const Linear& op, Worker& worker) {
  const Range panels{0, panel_count(op.matrix)}, tiles{0, ceil_div(op.rows, kTileRows)};
  if (tiles.size() == 0 || panels.size() == 0) return;
  const Int row_bytes = std::max<Int>(1, op.matrix.in_features * sizeof(float));
  const Int blocks = ceil_div(op.rows, std::max(kFewestBlockRows, kBlockBytes / row_bytes));
  // A few rows are bound by memory, which likes long streams. More are bound by arithmetic, which likes even shares.
  const Int tasks = worker.team.size * std::min<Int>(tiles.size(), 16);
  const Int strips = std::min(ceil_div(tasks, blocks), ceil_div(panels.size(), kTileVectors / 2));

  with_format(op.matrix.format, [&]<class W>(W) {
    worker.share(blocks * strips, [&](Int task) {
      const Range block = tiles.part(task / strips, blocks), strip = panels.part(task % strips, strips);
      const Range rows{block.first * kTileRows, std::min(op.rows, block.end * kTileRows)};
      if (op.rows <= kTileRows / 2) {
        multiply_block<W, kTileRows / 2, 2>(op, rows, strip);
      } else {
        multiply_block<W, kTileRows, kTileVectors / 2>(op, rows, strip);
      }
    });
  });
}

}  // namespace vlm
