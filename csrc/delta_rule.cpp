// The gated delta rule, a token at a time, so that a result does not depend on where chunks end.
//
// A value head's matrix has a row for each element of a key. Its columns do not affect each other, so it is stored
// and updated in strips of columns, each of which stays in the L1 cache while a sequence's tokens pass.
#include <cmath>

#include "functions.h"
#include "ops.h"
#include "tile.h"

namespace vlm {
namespace {

constexpr Int kStrip = kTileVectors * kLanes;
constexpr Int kTokensAhead = 4;  // rows lie too far apart for the hardware to prefetch

// Where the parts of a fused row start, and the sizes of a state.
struct Layout {
  Int keys, values, gates, width;
  Int matrices, state_size;

  explicit Layout(const DeltaRule& op)
      : keys(op.key_heads * op.key_size),
        values(2 * keys),
        gates(values + op.value_heads * op.value_size),
        width(gates + op.value_heads * op.value_size),
        matrices(op.value_heads * op.key_size * op.value_size),
        state_size(matrices + (op.taps - 1) * channels()) {}

  Int channels() const { return gates; }
};

VLM_INLINE float sum_of_squares(const float* x, Int size) {
  Vec total{};
  for (Int d = 0; d < size; d += kLanes) total = fma(load(x + d, size - d), load(x + d, size - d), total);
  return sum(total);
}

VLM_INLINE void prefetch_floats(const float* row, Int offset, Int count) {
  for (Int i = 0; i < count; i += kCacheLine / sizeof(float)) prefetch(row, (offset + i) * sizeof(float));
}

// Replaces a token's write strengths by their sigmoids, and its time steps by the decays that they cause.
void prepare_rates(const DeltaRule& op, Int token) {
  float* row = op.steps + token * 2 * op.value_heads;
  for (Int head = 0; head < op.value_heads; ++head) {
    float &strength = row[head], &step = row[op.value_heads + head];
    const float time = step + op.time_bias[head];
    strength = 1 / (1 + std::exp(-strength));
    const float exponent = -op.decay_rates[head] * (time > 20 ? time : std::log1p(std::exp(time)));
    step = exponent < -64 ? 0 : std::exp(exponent);  // keeps slow subnormals out of the matrix
  }
}

// The convolution and SiLU on one head's channels, in place. Heads are numbered through the row.
void convolve(const DeltaRule& op, const Layout& layout, Int sequence, Int head) {
  const bool is_value = head >= 2 * op.key_heads;
  const Int size = is_value ? op.value_size : op.key_size, padded = round_up(size, kLanes);
  const Int first = is_value ? layout.values + (head - 2 * op.key_heads) * size : head * size;
  const Int kept = op.taps - 1, channels = layout.channels();
  const float length = head < op.key_heads ? 1 / std::sqrt(float(size)) : 1;
  const auto stored = [&](Int slot, Int tap) {
    return op.states + slot * layout.state_size + layout.matrices + tap * channels + first;
  };
  float* earlier = scratch(kept * padded);
  std::fill_n(earlier, kept * padded, 0.0f);
  for (Int tap = 0; tap < kept && op.read_slots[sequence] >= 0; ++tap)
    std::copy_n(stored(op.read_slots[sequence], tap), size, earlier + tap * padded);

  for (Int token = op.starts[sequence]; token < op.starts[sequence + 1]; ++token) {
    float* x = op.x + token * layout.width + first;
    prefetch_floats(x, kTokensAhead * layout.width, size);
    for (Int d = 0; d < size; d += kLanes) {
      const float* weights = op.convolution + first + d;
      Vec input = load(x + d, size - d), total = input * load(weights + kept * channels, size - d);
      for (Int tap = kept - 1; tap >= 0; --tap) {
        const Vec older = load(earlier + tap * padded + d);
        store(earlier + tap * padded + d, std::exchange(input, older));
        total = fma(older, load(weights + tap * channels, size - d), total);
      }
      store(x + d, swish(total, total), size - d);
    }
    if (!is_value) {
      const float factor = length / std::sqrt(sum_of_squares(x, size) + 1e-6f);
      for (Int d = 0; d < size; d += kLanes) store(x + d, load(x + d, size - d) * factor, size - d);
    }
    for (Int tap = 0; tap < kept && op.write_slots[token] >= 0; ++tap)
      std::copy_n(earlier + tap * padded, size, stored(op.write_slots[token], tap));
  }
}

// Takes a sequence's tokens through the strip that starts at `column`. Only a head's last strip may not be `Whole`.
template <bool Whole>
void recur(const DeltaRule& op, const Layout& layout, Int sequence, Int head, Int column) {
  const Int rows = op.key_size, width = Whole ? kStrip : op.value_size - column;
  const Int query_at = head / (op.value_heads / op.key_heads) * rows, key_at = layout.keys + query_at;
  const Int output_at = head * op.value_size + column, value_at = layout.values + output_at;
  const auto stored = [&](Int slot) { return op.states + slot * layout.state_size + output_at * rows; };
  const auto get = [&](const float* row, int v) { return load(row + v * kLanes, width - v * kLanes); };
  const auto put = [&](float* row, int v, Vec x) { store(row + v * kLanes, x, width - v * kLanes); };

  const Int first = op.starts[sequence], end = op.starts[sequence + 1], ahead = kTokensAhead * layout.width;
  float* unstored = scratch(rows * width);
  const float* from = op.read_slots[sequence] < 0 ? unstored : stored(op.read_slots[sequence]);
  if (from == unstored) std::fill_n(unstored, rows * width, 0.0f);

  // What the matrix holds for a token's key. The pass that updates it finds this for the next token, in the same order.
  Vec recalled[kTileVectors] = {};
  const float* row = op.x + first * layout.width;
  for (Int i = 0; i < rows; ++i) {
    prefetch_floats(from, (i + 16) * width, width);
    VLM_UNROLL for (int v = 0; v < kTileVectors; ++v)
        recalled[v] = fma(get(from + i * width, v), splat(row[key_at + i]), recalled[v]);
  }
  for (Int token = first; token < end; ++token, row += layout.width) {
    for (const Int at : {query_at, key_at}) prefetch_floats(row, ahead + at, rows);
    prefetch_floats(row, ahead + value_at, width);
    const float* rates = op.steps + token * 2 * op.value_heads + head;
    const float strength = rates[0], decay = rates[op.value_heads];
    const float *query = row + query_at, *key = row + key_at, *next_key = token + 1 < end ? key + layout.width : key;
    float* to = op.write_slots[token] < 0 ? unstored : stored(op.write_slots[token]);
    Vec change[kTileVectors], answer[kTileVectors] = {};
    VLM_UNROLL for (int v = 0; v < kTileVectors; ++v)
        change[v] = (get(row + value_at, v) - std::exchange(recalled[v], Vec{}) * decay) * strength;
    for (Int i = 0; i < rows; ++i) {
      const Vec k = splat(key[i]), q = splat(query[i]), next = splat(next_key[i]);
      VLM_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const Vec updated = fma(k, change[v], get(from + i * width, v) * decay);
        put(to + i * width, v, updated);
        answer[v] = fma(updated, q, answer[v]), recalled[v] = fma(updated, next, recalled[v]);
      }
    }
    VLM_UNROLL for (int v = 0; v < kTileVectors; ++v) put(op.x + token * layout.width + value_at, v, answer[v]);
    from = to;
  }
}

// The answers have taken the values' place.
void norm_and_gate(const DeltaRule& op, const Layout& layout, Int token) {
  const Int size = op.value_size;
  for (Int head = 0; head < op.value_heads; ++head) {
    const float* row = op.x + token * layout.width + head * size;
    const float *answer = row + layout.values, *gates = row + layout.gates;
    float* out = op.out + (token * op.value_heads + head) * size;
    const float factor = 1 / std::sqrt(sum_of_squares(answer, size) / size + float(op.norm_eps));
    for (Int d = 0; d < size; d += kLanes) {
      const Vec gate = load(gates + d, size - d), scale = load(op.norm_scale + d, size - d);
      store(out + d, load(answer + d, size - d) * factor * scale * swish(gate, gate), size - d);
    }
  }
}

}  // namespace

const char* check(const DeltaRule& op) {
  if (const char* error = check_starts(op.starts, op.sequences, op.tokens)) return error;
  const auto outside = [&](Int slot) { return slot < -1 || slot >= op.slots; };
  if (std::any_of(op.read_slots, op.read_slots + op.sequences, outside) ||
      std::any_of(op.write_slots, op.write_slots + op.tokens, outside))
    return "a slot is outside the states";
  std::vector<Int> writers(op.slots, -1);
  for (Int sequence = 0; sequence < op.sequences; ++sequence) {
    for (Int token = op.starts[sequence]; token < op.starts[sequence + 1]; ++token) {
      const Int slot = op.write_slots[token];
      if (slot >= 0 && std::exchange(writers[slot], sequence) >= 0) return "a state is written twice";
    }
  }
  for (Int sequence = 0; sequence < op.sequences; ++sequence) {
    const Int slot = op.starts[sequence] < op.starts[sequence + 1] ? op.read_slots[sequence] : -1;
    if (slot >= 0 && writers[slot] >= 0 && writers[slot] != sequence)
      return "a sequence reads a state that another writes";
  }
  return nullptr;
}

void run(const DeltaRule& op, Worker& worker) {
  const Layout layout(op);
  const auto share_sequences = [&](Int parts, Int per_task, auto body) {
    worker.share(op.sequences * parts, per_task, [&](Int task) {
      if (op.starts[task / parts] < op.starts[task / parts + 1]) body(task / parts, task % parts);
    });
  };
  worker.share(op.tokens, 16, [&](Int token) { prepare_rates(op, token); });
  share_sequences(2 * op.key_heads + op.value_heads, op.tokens > 8 * op.sequences ? 1 : 8,
                  [&](Int sequence, Int head) { convolve(op, layout, sequence, head); });
  const Int strips = ceil_div(op.value_size, kStrip);
  share_sequences(op.value_heads * strips, 1, [&](Int sequence, Int part) {
    const Int column = part % strips * kStrip;
    (column + kStrip <= op.value_size ? recur<true> : recur<false>)(op, layout, sequence, part / strips, column);
  });
  worker.share(op.tokens, 4, [&](Int token) { norm_and_gate(op, layout, token); });
}

}  // namespace vlm
