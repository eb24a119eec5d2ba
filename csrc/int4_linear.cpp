// Matrix products over 4-bit panels. Inputs are rounded to bytes with a scale for each group. A group's sum is an exact
// integer on vectors and on tiles alike, and groups are scaled and added in order, so every path gives the same bits.
#include "int4.h"
#include "products.h"

namespace vlm {
namespace {

// Makes a level unsigned, for x86, and leaves it small enough that two products fit 16 bits.
constexpr int kLevelOffset = kWeightOffset / 2;
constexpr Int kBlockRows = kAmx ? 192 : 96;  // of rounded rows, which share each widening of the weights
constexpr int kFewRows = 3;                  // that widen them in registers instead
constexpr int kPanels = kAmx ? 1 : kTileVectors / 2;
constexpr Int kWidenedSteps = 4096 / (kPanelWidth * kPanels);  // 16 KiB, to stay in the L1 cache

struct GroupScale {
  int32_t start;  // of each sum, to cancel kLevelOffset
  float scale;
};

// A block of input rows. Each has `digits` rounded rows, of which each holds what the ones before it left over.
struct Rounded {
  Range rows;
  Int height;          // in rounded rows
  Int8x4* data;        // by tile of steps, then row
  GroupScale* scales;  // by group, then row

  VLM_INLINE Int8x4* at(Int row, Int step) const {
    return data + (size_t(step) / kAmxSteps * height + row) * kAmxSteps + size_t(step) % kAmxSteps;
  }
};

// How the rounded rows lie in the workspace.
class Blocks {
 public:
  explicit Blocks(const Linear& op)
      : matrix(op.matrix),
        rows(op.rows),
        each(round_up(ceil_div(rows, ceil_div(rows * matrix.book.digits, kBlockRows)), kAmxRows)),
        row_floats(matrix.book.digits * round_up(matrix.steps + 2 * matrix.groups, kAmxSteps)) {}

  Int count() const { return ceil_div(rows, each); }
  Int floats() const { return rows * row_floats + kAmxRows * kAmxSteps; }  // a tile may read past the last row

  Rounded at(float* workspace, Int block) const {
    const Range own{block * each, std::min(rows, (block + 1) * each)};
    const Int height = own.size() * matrix.book.digits;
    auto* data = reinterpret_cast<Int8x4*>(workspace + own.first * row_floats);
    return {own, height, data, reinterpret_cast<GroupScale*>(data + height * matrix.steps)};
  }

  const Int4Panels matrix;
  const Int rows, each, row_floats;
};

void round_row(const Linear& op, const Int4Panels& matrix, const Rounded& block, Int row) {
  const float* x = op.x + row * op.matrix.in_features;
  const Int columns = matrix.book.columns, digits = matrix.book.digits;
  float* floats = scratch(4 * matrix.steps);
  if (const int32_t* order = matrix.book.order) {
    for (Int k = 0; k < columns; ++k) floats[k] = order[k] < 0 ? 0 : x[order[k]];
    x = floats;
  }
  for (Int k = 0; k < columns; k += kBlockFeatures) {
    Block some;
    VLM_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
      prefetch(x + k + v * kLanes, 2048);
      some[v] = load(x + k + v * kLanes, columns - k - v * kLanes);
    }
    if (op.matrix.rotated) flip_and_scale(some), butterflies(some);
    VLM_UNROLL for (int v = 0; v < kBlockVectors; ++v) store(floats + k + v * kLanes, some[v]);
  }
  for (Int group = 0; group < matrix.groups; ++group) {
    const Range steps = matrix.steps_of(group);
    float scale = largest_size(floats + 4 * steps.first, 4 * steps.size()) / 127;
    float factor = 1 / std::max(scale, std::numeric_limits<float>::min());
    for (Int digit = 0; digit < digits; ++digit, scale /= 254, factor = 254) {
      const Int own = (row - block.rows.first) * digits + digit;
      Vec total{};
      for (Int step = steps.first; step < steps.end; step += kLanes / 4) {
        const Vec exact = load(floats + 4 * step) * factor, shifted = exact + kRounder, whole = shifted - kRounder;
        store_bytes(block.at(own, step), Bits(shifted));
        store(floats + 4 * step, exact - whole);
        total += whole;
      }
      const float excess = sum(total) * kLevelOffset;
      block.scales[group * block.height + own] = {excess == excess ? -int32_t(excess) : 0, scale};
    }
  }
}

VLM_INLINE Vec add_group(Ints sums, float input_scale, Vec scales, Vec total) {
  return fma(__builtin_convertvector(sums, Vec) * input_scale, scales, total);
}

// `totals` has a pair of vectors for each rounded row.
void finish(const Linear& op, const Rounded& block, Vec* totals, Int panel) {
  const Int digits = op.matrix.codebook.digits;
  for (Int i = 0; digits > 1 && i < 2 * block.rows.size(); ++i) {
    Vec total{};
    for (Int digit = 0; digit < digits; ++digit) total += totals[(i / 2 * digits + digit) * 2 + i % 2];
    totals[i] = total;
  }
  epilogue(op, totals, block.rows, panel, op.matrix.scales);
}

// One group's sums. levels(panel of the tile, step, pair) loads the weights.
template <int Rows, int Panels>
VLM_INLINE Tile<Rows, 2 * Panels, Ints> sum_group(const Rounded& block, Int row, Int group, Range steps, auto levels) {
  const GroupScale* scales = block.scales + group * block.height + row;
  Tile<Rows, 2 * Panels, Ints> tile;
  tile.each([&](Ints& sum, int r, int) { sum = scales[r].start + Ints{}; });
  for (Int first = steps.first; first < steps.end; first += 4) {
    const Int8x4* x = block.at(row, first);
    VLM_UNROLL_FOUR for (Int k = 0; k < 4; ++k) {
      Bytes vectors[2 * Panels];
      VLM_UNROLL for (int p = 0; p < Panels; ++p) levels(p, first + k, vectors + 2 * p);
      tile.add(x + k, kAmxSteps, vectors);
    }
  }
  return tile;
}

// Memory is the limit, so a tile takes a panel from each of several long streams.
template <int Rows, bool HasZeros>
[[gnu::noinline]] void multiply_few(const Linear& op, const Rounded& block, Range panels) {
  constexpr int kStreams = kOneStream ? 1 : Rows == 1 ? 4 : Rows == 2 ? 2 : kTileVectors / 2;
  const Int4Panels matrix(op.matrix);
  const Bytes table = matrix.table(kLevelOffset);
  const Int spacing = ceil_div(panels.size(), kStreams);
  for (Int first = panels.first; first < panels.first + spacing; ++first) {
    // A stream that has run out repeats the first.
    Int panel[kStreams];
    const Int8x4* codes[kStreams];
    for (int p = 0; p < kStreams; ++p) {
      panel[p] = first + p * spacing < panels.end ? first + p * spacing : first;
      codes[p] = matrix.codes(panel[p]);
    }
    Vec totals[kStreams][2 * Rows] = {};
    for (Int group = 0; group < matrix.groups; ++group) {
      Bytes zeros[2 * kStreams];
      Vec scales[2 * kStreams];
      VLM_UNROLL for (int p = 0; p < kStreams; ++p) {
        matrix.load_scales(panel[p], group, scales + 2 * p);
        if (HasZeros) matrix.load_zeros(panel[p], group, zeros + 2 * p);
      }
      const auto levels = [&](int p, Int step, Bytes* pair) __attribute__((always_inline)) {
        if (!kOneStream && step * sizeof(Bytes) % kCacheLine == 0) prefetch(codes[p] + step * kLanes, kNearBytes);
        load_levels(codes[p] + step * kLanes, table, pair);
        if (HasZeros) pair[0] -= zeros[2 * p], pair[1] -= zeros[2 * p + 1];
      };
      sum_group<Rows, kStreams>(block, 0, group, matrix.steps_of(group), levels).each([&](Ints sums, int r, int v) {
        Vec& total = totals[v / 2][2 * r + v % 2];
        total = add_group(sums, block.scales[group * Rows + r].scale, scales[v], total);
      });
    }
    for (int p = 0; p < kStreams && first + p * spacing < panels.end; ++p) finish(op, block, totals[p], panel[p]);
  }
}

// A few groups of adjacent panels, widened to bytes once for a block of rows.
class Stretch {
 public:
  // On AMX a small group has a tile to itself, with zeros for the other groups' steps.
  explicit Stretch(const Int4Panels& matrix)
      : matrix(matrix),
        span(kAmx ? std::max(matrix.group_steps, kAmxSteps) : matrix.group_steps),
        capacity(kWidenedSteps / span),
        table(matrix.table(kAmx ? 0 : kLevelOffset)) {
    if (span > matrix.group_steps) std::memset(levels, 0, sizeof levels);
  }

  void widen(Int p, Int panel) {
    const Bytes table = this->table;
    for (Int group = groups.first; group < groups.end; ++group) {
      const Range steps = matrix.steps_of(group);
      const Int8x4* from = matrix.codes(panel, steps.first);
      Bytes *to = levels[p][(group - groups.first) * span + steps.first % span], zeros[2], pair[2];
      matrix.load_scales(panel, group, scales[group - groups.first] + 2 * p), matrix.load_zeros(panel, group, zeros);
      VLM_UNROLL_FOUR for (Int k = 0; k < steps.size(); ++k) {
        load_levels(from + k * kLanes, table, pair);
        to[2 * k] = pair[0] - zeros[0], to[2 * k + 1] = pair[1] - zeros[1];
      }
    }
  }

  const Int4Panels matrix;
  const Int span, capacity;  // steps for each group, and groups
  const Bytes table;
  Range groups{};
  alignas(kCacheLine) Bytes levels[kPanels][kWidenedSteps][2];
  Vec scales[kWidenedSteps / 4][2 * kPanels];
};

// Prefetches the next stretch, and the lines that the results will go to, at the pace of the arithmetic.
class Lookahead {
 public:
  Lookahead(const Linear& op, const Stretch& stretch, const Rounded& block, Int panel)
      : width(op.matrix.out_features),
        apart(stretch.matrix.steps * sizeof(Bytes)),
        lines(ceil_div(kPanels * outputs_per_panel(op.matrix) * sizeof(float), kCacheLine)) {
    const Int4Panels& matrix = stretch.matrix;
    const Range groups = stretch.groups;
    const Int calls = groups.size() * ceil_div(block.height, kAmx ? 2 * kAmxRows : kTileRows);
    const bool last = groups.end == matrix.groups;
    codes = last ? matrix.codes(panel + kPanels) : matrix.codes(panel, groups.end * matrix.group_steps);
    code_lines = stretch.capacity * matrix.group_steps * sizeof(Bytes) / kCacheLine;
    line_pace = ceil_div(code_lines, calls);
    const Int first = block.rows.size() * groups.first / matrix.groups;
    rows = block.rows.size() * groups.end / matrix.groups - first, row_pace = ceil_div(rows, calls);
    const Int at = (block.rows.first + first) * width + panel * outputs_per_panel(op.matrix);
    out = op.out + at, residual = op.residual ? op.residual + at : out;
  }

  // Once for each group of each tile.
  VLM_INLINE void operator()() {
    for (Int i = 0; i < line_pace && code_lines; ++i, --code_lines, codes += kCacheLine / sizeof *codes)
      for (int p = 0; p < kPanels; ++p) prefetch<kL2>(codes, p * apart);
    for (Int i = 0; i < row_pace && rows; ++i, --rows, out += width, residual += width)
      for (Int line = 0; line < lines; ++line)
        prefetch<kL2>(out, line * kCacheLine), prefetch<kL2>(residual, line * kCacheLine);
  }

 private:
  Int width, apart, lines, code_lines, line_pace, rows, row_pace;
  const Int8x4* codes;
  const float *out, *residual;
};

// `totals` is by panel, then row.
template <int Rows>
[[gnu::noinline]] void add_on_vectors(const Stretch& stretch, const Rounded& block, Int row, Vec* totals,
                                      Lookahead& ahead) {
  const Int first_step = stretch.groups.first * stretch.span;
  const auto levels = [&](int p, Int step, Bytes* pair) __attribute__((always_inline)) {
    pair[0] = stretch.levels[p][step - first_step][0], pair[1] = stretch.levels[p][step - first_step][1];
  };
  for (Int group = stretch.groups.first; group < stretch.groups.end; ++group) {
    const GroupScale* inputs = block.scales + group * block.height + row;
    const Vec* scales = stretch.scales[group - stretch.groups.first];
    ahead();
    auto tile = sum_group<Rows, kPanels>(block, row, group, stretch.matrix.steps_of(group), levels);
    tile.each([&](Ints sums, int r, int v) {
      Vec& total = totals[2 * (v / 2 * block.height + row + r) + v % 2];
      total = add_group(sums, inputs[r].scale, scales[v], total);
    });
  }
}

#ifdef VLM_AMX
// The vector units scale one group's sums while the matrix unit makes the next.
[[gnu::noinline]] void add_on_tiles(const Stretch& stretch, const Rounded& block, Vec* totals, Lookahead ahead) {
  alignas(kCacheLine) Ints buffers[2][2 * kAmxRows][2];
  struct {
    Int rows = 0;
    const Ints* sums;
    const GroupScale* inputs;
    Vec *totals, scales[2];

    VLM_INLINE void add(Int most) {
      const Int count = std::min(most, rows);
      VLM_UNROLL_FOUR for (Int r = 0; r < count; ++r, sums += 2, totals += 2, ++inputs) {
        const float scale = inputs->scale;
        for (int v = 0; v < 2; ++v) totals[v] = add_group(sums[v], scale, scales[v], totals[v]);
      }
      rows -= count;
    }
  } before{};
  int turn = 0;
  const Int height = block.height;
  for (Int row = 0; row < height; row += 2 * kAmxRows) {
    const Int rows = std::min(2 * kAmxRows, height - row);
    for (Int group = stretch.groups.first; group < stretch.groups.end; ++group, turn ^= 1) {
      const Range steps = stretch.matrix.steps_of(group);
      const Int index = group - stretch.groups.first;
      with_constant<2>(ceil_div(rows, kAmxRows), [&](auto row_tiles) __attribute__((always_inline)) {
        using Sums = AmxSums<SignedInt8x4, row_tiles.value>;
        Sums::zero();
        for (Int k = 0; k < steps.size(); k += kAmxSteps) {
          const Int8x4* x = block.at(row, (steps.first + k) / kAmxSteps * kAmxSteps);
          Sums::template add<kL2, kL1>({x, kAmxRows * kCacheLine, kCacheLine},
                                       {stretch.levels[0][index * stretch.span + k], kCacheLine, 2 * kCacheLine});
          before.add(kAmxRows);
        }
        before.add(kAmxRows);
        Sums::store(reinterpret_cast<float*>(buffers[turn]), kPanelWidth);
      });
      ahead();
      const Vec* scales = stretch.scales[index];
      before = {rows, *buffers[turn], block.scales + group * height + row, totals + 2 * row, {scales[0], scales[1]}};
    }
  }
  before.add(2 * kAmxRows);
}
#endif

void multiply_many(const Linear& op, const Rounded& block, Range panels) {
  const Int4Panels matrix(op.matrix);
  Stretch stretch(matrix);
  Vec* totals = reinterpret_cast<Vec*>(scratch(kPanels * block.height * kPanelWidth));
  for (Int first = panels.first; first < panels.end; first += kPanels) {
    const Int count = std::min<Int>(kPanels, panels.end - first);
    std::fill_n(totals, 2 * kPanels * block.height, Vec{});
    for (Int group = 0; group < matrix.groups; group += stretch.capacity) {
      stretch.groups = {group, std::min(matrix.groups, group + stretch.capacity)};
      for (Int p = 0; p < kPanels; ++p) stretch.widen(p, first + std::min(p, count - 1));
      Lookahead ahead(op, stretch, block, first);
#ifdef VLM_AMX
      add_on_tiles(stretch, block, totals, ahead);
#else
      in_pieces<kTileRows>(block.height,
                           [&](Int row, auto size) { add_on_vectors<size.value>(stretch, block, row, totals, ahead); });
#endif
    }
    for (Int p = 0; p < count; ++p) finish(op, block, totals + 2 * p * block.height, first + p);
  }
}

void multiply(const Linear& op, const Rounded& block, Range panels) {
  if (block.height > kFewRows) return multiply_many(op, block, panels);
  with_constant<kFewRows>(block.height, [&](auto rows) {
    (op.matrix.codebook.zeros ? multiply_few<rows.value, true> : multiply_few<rows.value, false>)(op, block, panels);
  });
}

}  // namespace

Int int4_workspace(const Linear& op) { return op.rows ? Blocks(op).floats() : 0; }

void multiply_int4(const Linear& op, Worker& worker, Range panels) {
  const Blocks blocks(op);
  float* workspace = worker.team.workspace;
  worker.share(op.rows, op.rows > 64 ? kAmxRows : 4,
               [&](Int row) { round_row(op, blocks.matrix, blocks.at(workspace, row / blocks.each), row); });
  // A few rows are bound by memory, which likes long streams. More are bound by arithmetic, which likes even shares.
  const Int threads = worker.team.size;
  const Int tasks = threads == 1 ? 1 : threads * std::min<Int>(ceil_div(op.rows, kTileRows), 8);
  const Range tiles{0, ceil_div(panels.size(), kPanels)};
  const Int strips = std::min(ceil_div(tasks, blocks.count()), tiles.size());
  worker.share(blocks.count() * strips, [&](Int task) {
    const Range strip = tiles.part(task % strips, strips);
    multiply(op, blocks.at(workspace, task / strips),
             {panels.first + strip.first * kPanels, std::min(panels.end, panels.first + strip.end * kPanels)});
  });
}

}  // namespace vlm
