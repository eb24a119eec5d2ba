// Packed and paged attention: rotation, the cache write, and the division of the work into tasks.
#include "decode_attention.h"
#include "ops.h"
#include "tiled_attention.h"

namespace vlm {
namespace {

constexpr Int kMostTaskQueries = 512;

Int token_count(const Attention& a, Int sequence) { return a.starts[sequence + 1] - a.starts[sequence]; }

void rotate(const Attention& a, Int token) {
  if (a.query_gain) {
    float* queries = fused_head(a, token, 0);
    const float gain = a.query_gain[token];
    for (Int i = 0; i < a.query_heads * a.head_size; ++i) queries[i] *= gain;
  }
  const Int half = a.head_size / 2;
  for (Int i = 0; i < half; i += kLanes) {
    const Int left = half - i;
    const Vec cos = load(a.cos + token * half + i, left), sin = load(a.sin + token * half + i, left);
    for (Int head = 0; head < a.query_heads + a.kv_heads; ++head) {
      float* x = fused_head(a, token, head) + i;
      const Vec first = load(x, left), second = load(x + half, left);
      store(x, first * cos - second * sin, left);
      store(x + half, second * cos + first * sin, left);
    }
  }
}

template <class T>
void write_cache(const PagedAttention& op, Int token) {
  const Attention& a = op.attention;
  for (Int head = 0; head < a.kv_heads; ++head) {
    const Int at = (head * op.cache.slots + op.slots[token]) * padded_size(a);
    for (const Side side : {kKeys, kValues}) {
      const float* from = fused_head(a, token, a.query_heads + side * a.kv_heads + head);
      T* to = static_cast<T*>(side == kKeys ? op.cache.keys : op.cache.values) + at;
      for (Int d = 0; d < a.head_size; d += kPair) {
        Vec pair[2];
        load_padded(a, from, d, pair);
        if constexpr (kIsFp8<T>)
          for (Vec& x : pair) x /= cache_scale(op, side, head);
        store_pair(to + d, pair);
      }
    }
  }
}

// The queries of the sequences with at least `fewest_tokens`, in pieces small enough to keep all threads busy.
// Later queries come first, because in causal attention they take longest.
std::vector<Queries> divide_queries(const Attention& a, Int fewest_tokens, Int threads) {
  const Int share = round_up(ceil_div(a.tokens * a.query_heads, 8 * threads), kBandQueries);
  const Int size = std::min(share, kMostTaskQueries);
  std::vector<Queries> pieces;
  for (Int sequence = 0; sequence < a.sequences; ++sequence) {
    if (token_count(a, sequence) < fewest_tokens) continue;
    const Int count = token_count(a, sequence) * group_size(a);
    for (Int first = (count - 1) / size * size; first >= 0; first -= size)
      for (Int head = 0; head < a.kv_heads; ++head)
        pieces.push_back({sequence, head, first, std::min(count, first + size)});
  }
  return pieces;
}

Visibility causal(const PagedAttention& op, Int sequence) {
  const Int length = op.context_lengths[sequence];
  return {length - token_count(op.attention, sequence), length, (op.window ? op.window : length) - 1, 0};
}

// The contexts of the sequences that have one token, in order.
std::vector<Span> divide_contexts(const PagedAttention& op) {
  std::vector<Span> spans;
  for (Int sequence = 0; sequence < op.attention.sequences; ++sequence) {
    if (token_count(op.attention, sequence) != 1) continue;
    const Visibility visible = causal(op, sequence);
    const Int keys = visible.length - visible.first(0);
    const Int size = std::clamp(round_up(keys / 8, 64), kMinSpanKeys, kMaxSpanKeys);
    for (Int first = visible.first(0); first < visible.length; first += size)
      spans.push_back({sequence, first, std::min(visible.length, first + size), ceil_div(keys, size)});
  }
  return spans;
}

template <class T>
void prefill(const PagedAttention& op, Worker& worker) {
  const std::vector<Queries> pieces = divide_queries(op.attention, 2, worker.team.size);
  worker.share(pieces.size(), [&](Int task) {
    const Queries& queries = pieces[task];
    attend_tiled(op.attention, queries, causal(op, queries.sequence),
                 PagedContext<T>{op, queries.sequence, queries.head});
  });
}

template <class T>
void decode(const PagedAttention& op, Worker& worker) {
  const Attention& a = op.attention;
  const std::vector<Span> spans = divide_contexts(op);
  const Int count = spans.size(), group = group_size(a), step = a.query_heads * partial_size(a);
  const auto partial = [&](Int span, Int head) { return worker.team.workspace + span * step + head * partial_size(a); };

  const auto merge = [&](Int first, Int kv_head) {
    const Int sequence = spans[first].sequence;
    for (Int head = kv_head * group; head < (kv_head + 1) * group; ++head)
      merge_spans(a, partial(first, head), spans[first].parts, step, output_head(a, a.starts[sequence], head));
  };

  worker.share(count * a.kv_heads, [&](Int task) {
    const Int span = task % count, kv_head = task / count;
    attend_span(PagedContext<T>{op, spans[span].sequence, kv_head}, spans[span], partial(span, kv_head * group));
    if (spans[span].parts == 1) merge(span, kv_head);
  });

  // Short contexts are done by now, and need no second wait.
  std::vector<Int> divided;
  for (Int first = 0; first < count; first += spans[first].parts)
    if (spans[first].parts > 1) divided.push_back(first);
  worker.share(divided.size() * a.kv_heads, [&](Int task) { merge(divided[task / a.kv_heads], task % a.kv_heads); });
}

}  // namespace

void run(const PackedAttention& op, Worker& worker) {
  const Attention& a = op.attention;
  if (a.cos) worker.share(a.tokens, 16, [&](Int token) { rotate(a, token); });
  const std::vector<Queries> pieces = divide_queries(a, 1, worker.team.size);
  worker.share(pieces.size(), [&](Int task) {
    const Queries& queries = pieces[task];
    const Int length = token_count(a, queries.sequence);
    attend_tiled(a, queries, Visibility{0, length, length, length}, FusedContext{a, queries.sequence, queries.head});
  });
}

const char* check(const PagedAttention& op) {
  const Attention& a = op.attention;
  const auto all_below = [](const auto* indices, Int count, Int limit) {
    return std::all_of(indices, indices + count, [&](Int index) { return 0 <= index && index < limit; });
  };
  if (a.starts[0] != 0 || a.starts[a.sequences] != a.tokens || !std::is_sorted(a.starts, a.starts + a.sequences + 1))
    return "query_starts must rise from zero to the number of tokens";
  if (!all_below(op.slots, a.tokens, op.cache.slots)) return "a slot is outside the cache";
  for (Int sequence = 0; sequence < a.sequences; ++sequence) {
    const Int length = op.context_lengths[sequence], blocks = ceil_div(length, op.cache.block_size);
    if (length < token_count(a, sequence)) return "a context is shorter than its new tokens";
    if (blocks > op.table_width) return "a context is longer than its block table";
    if (!all_below(op.block_tables + sequence * op.table_stride, blocks, op.cache.slots / op.cache.block_size))
      return "a block is outside the cache";
  }
  return nullptr;
}

Int workspace(const PagedAttention& op) {
  return divide_contexts(op).size() * op.attention.query_heads * partial_size(op.attention);
}

void run(const PagedAttention& op, Worker& worker) {
  const auto attend = [&]<class T>(T) {
    worker.share(op.attention.tokens, 8, [&](Int token) {
      rotate(op.attention, token);
      write_cache<T>(op, token);
    });
    prefill<T>(op, worker);
    decode<T>(op, worker);
  };
  if (op.cache.format == Format::fp8) return attend(Fp8{});
  with_format(op.cache.format, attend);
}

}  // namespace vlm
