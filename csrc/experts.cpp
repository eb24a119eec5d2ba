// A mixture of experts. Tokens are grouped by expert, so an expert's weights are read once for a block of them.
// A token adds its experts' outputs in the order of their numbers, whatever its batch-mates chose.
#include <cmath>
#include <numeric>

#include "ops.h"
#include "panels.h"
#include "tile.h"

namespace vlm {
namespace {

constexpr Int kBlockRows = 192;

// One of a token's experts, and its share of the output.
struct Choice {
  int32_t token, expert;
  float share;
};

// Adjacent grouped choices of one expert.
struct Block {
  int32_t first, size;
};

// The workspace. Neither its sizes nor the numbers of tasks may depend on the routing, which a late thread finds gone.
struct Routing {
  Int pairs, inner, most_blocks;
  float* hidden;  // the up projection's output for each grouped choice
  Choice *by_token, *by_expert;
  Block* blocks;  // those past the last are empty

  explicit Routing(const Experts& op)
      : pairs(op.rows * op.chosen),
        inner(op.up->matrix.out_features),
        most_blocks(std::min(pairs, op.count + pairs / kBlockRows)) {}

  Int floats() const { return pairs * inner + (2 * pairs * sizeof(Choice) + most_blocks * sizeof(Block)) / 4; }

  void place(float* memory) {
    hidden = memory;
    by_token = reinterpret_cast<Choice*>(hidden + pairs * inner), by_expert = by_token + pairs;
    blocks = reinterpret_cast<Block*>(by_expert + pairs);
  }
};

// Keeps the best scores so far in falling order. Among equals the first wins, and NaNs still give distinct experts.
void choose(const Experts& op, int32_t token, Choice* best) {
  const float* scores = op.scores + token * op.count;
  for (int32_t expert = 0; expert < op.count; ++expert) {
    Int at = std::min<Int>(expert, op.chosen);
    for (; at > 0 && scores[expert] > best[at - 1].share; --at)
      if (at < op.chosen) best[at] = best[at - 1];
    if (at < op.chosen) best[at] = {token, expert, scores[expert]};
  }
  const float top = best[0].share;
  float total = 0;
  for (Int i = 0; i < op.chosen; ++i) total += best[i].share = std::exp(best[i].share - top);
  for (Int i = 0; i < op.chosen; ++i) best[i].share = best[i].share / total * (op.gains ? op.gains[best[i].expert] : 1);
}

// A counting sort.
void group(const Experts& op, const Routing& routing) {
  std::vector<Int> starts(op.count + 1);
  for (Int i = 0; i < routing.pairs; ++i) ++starts[routing.by_token[i].expert + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  Block* next = routing.blocks;
  for (Int expert = 0; expert < op.count; ++expert) {
    const Range all{starts[expert], starts[expert + 1]};
    for (Int part = 0, parts = ceil_div(all.size(), kBlockRows); part < parts; ++part)
      *next++ = {int32_t(all.part(part, parts).first), int32_t(all.part(part, parts).size())};
  }
  std::fill(next, routing.blocks + routing.most_blocks, Block{});
  for (Int i = 0; i < routing.pairs; ++i) routing.by_expert[starts[routing.by_token[i].expert]++] = routing.by_token[i];
}

// The calling thread's room for a block's rows. The products use `scratch` themselves.
float* block_buffer(Int floats) {
  static thread_local Buffer buffer;
  return buffer.reserve(floats);
}

void project_up(const Experts& op, const Routing& routing, Block block, Range panels) {
  const Choice* choices = routing.by_expert + block.first;
  const Int width = op.up->matrix.in_features;
  float *x = block_buffer(block.size * width), *out = routing.hidden + block.first * routing.inner;
  for (Int i = 0; i < block.size; ++i) std::copy_n(op.x + choices[i].token * width, width, x + i * width);
  const Projection& up = op.up[choices->expert];
  multiply_alone({Kind::linear, up.matrix, up.bias, x, block.size, op.activation, nullptr, out}, panels);
}

// One thread has these output columns of every expert, so no expert's output needs to be kept.
void project_down(const Experts& op, const Routing& routing, Range panels) {
  const Int width = op.down->matrix.out_features;
  const Int first = panels.first * kPanelWidth, end = std::min(width, panels.end * kPanelWidth);
  const auto add = [&](Int token, const float* from, float share) {
    float* total = op.out + token * width;
    for (Int i = first; i < end; i += kLanes)
      store(total + i, load(total + i, end - i) + load(from + i, end - i) * share, end - i);
  };
  for (Int token = 0; token < op.rows; ++token) std::fill_n(op.out + token * width + first, end - first, 0.0f);
  for (const Block* block = routing.blocks; block < routing.blocks + routing.most_blocks && block->size; ++block) {
    const Choice* choices = routing.by_expert + block->first;
    const float* x = routing.hidden + block->first * routing.inner;
    float* y = block_buffer(block->size * width);
    const Projection& down = op.down[choices->expert];
    multiply_alone({Kind::linear, down.matrix, down.bias, x, block->size, Activation::none, nullptr, y}, panels);
    for (Int i = 0; i < block->size; ++i) add(choices[i].token, y + i * width, choices[i].share);
  }
  for (Int token = 0; op.residual && token < op.rows; ++token) add(token, op.residual + token * width, 1);
}

}  // namespace

Int workspace(const Experts& op, Int) { return Routing(op).floats(); }

void run(const Experts& op, Worker& worker) {
  if (op.rows == 0) return;
  Routing routing(op);
  routing.place(worker.team.workspace);
  worker.share(op.rows, 16, [&](Int token) { choose(op, token, routing.by_token + token * op.chosen); });
  worker.share(1, [&](Int) { group(op, routing); });

  const Int threads = worker.team.size;
  const Range up{0, panel_count(op.up->matrix)}, down{0, panel_count(op.down->matrix)};
  const Int up_strips = std::min(up.size(), ceil_div(4 * threads, routing.most_blocks));
  worker.share(routing.most_blocks * up_strips, [&](Int task) {
    const Block block = routing.blocks[task / up_strips];
    if (block.size) project_up(op, routing, block, up.part(task % up_strips, up_strips));
  });
  // A few rows are bound by memory, which likes long streams. More are bound by arithmetic, which likes even shares.
  const Int down_strips = std::min(down.size(), threads * (op.rows > kTileRows && threads > 1 ? 2 : 1));
  worker.share(down_strips, [&](Int strip) { project_down(op, routing, down.part(strip, down_strips)); });
}

}  // namespace vlm
