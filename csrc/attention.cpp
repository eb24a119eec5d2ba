// Packed and paged attention: rotation, the cache write, and the division of the work into tasks.
#include "attend.h"
#include "ops.h"

namespace vlm {
namespace {

constexpr Int kQueryStep = 96;  // whole bands of either size
constexpr Int kMostPieceQueries = 1056;  // with heads of up to 128; fewer of wider ones fit the L2 cache
constexpr Int kFewQueries = 32;  // with no more, threads may divide a context instead
constexpr Int kPagePair = 2 * kPageKeys;
constexpr Int kMostWindowTokens = 96;  // whose rows fit the L2 cache

void rotate(const Attention& a, Int token) {
  if (a.query_gain) {
    float* queries = fused_head(a, token, 0);
    const float gain = a.query_gain[token];
    for (Int i = 0; i < a.query_heads * a.head_size; ++i) queries[i] *= gain;
  }
  const Int half = a.pairs;
  for (Int head = 0; head < a.query_heads + fused_kv_heads(a); ++head) {
    float* x = fused_head(a, token, head);
    for (Int i = 0; i < half; i += kLanes) {
      const Int left = half - i;
      for (const Int at : {i, half + i}) prefetch<kL2>(x + at, 4 * fused_width(a));
      const Vec cos = load(a.cos + token * half + i, left), sin = load(a.sin + token * half + i, left);
      const Vec first = load(x + i, left), second = load(x + half + i, left);
      store(x + i, fma(first, cos, -second * sin), left);
      store(x + half + i, fma(second, cos, first * sin), left);
    }
  }
}

template <class T>
void write_cache(const PagedAttention& op, Int token) {
  const Attention& a = op.attention;
  const Int slot = op.slots[token], size = padded_size(a);
  for (Int head = 0; head < a.kv_heads; ++head) {
    // A key touches every line of its page, and stores would wait for them one at a time.
    const T* keys = cache_page<T>(op, kKeys, head, slot);
    for (Int byte = 0; byte < page_size(a) * Int(sizeof(T)); byte += kCacheLine) prefetch(keys, byte);
    for (const Side side : {kValues, kKeys}) {
      const float* from = fused_head(a, token, side, head);
      T* page = cache_page<T>(op, side, head, slot);
      for (Int d = 0; d < size; d += kLanes) {
        Vec x = load(from + d, a.head_size - d);
        if constexpr (kIsFp8<T>) x /= cache_scale(op, side, head);
        T rounded[kLanes], *to = page + place<T>(side, size, slot % kPageKeys, d);
        store(rounded, x);
        // One at a time, since another thread may be writing the position that shares their lanes.
        if (side == kKeys) {
          VLM_UNROLL for (int i = 0; i < kLanes; ++i) to[place<T>(kKeys, size, 0, i)] = rounded[i];
        } else {
          VLM_UNROLL for (int i = 0; i < kLanes; ++i) to[place<T>(kValues, size, 0, i)] = rounded[i];
        }
      }
    }
  }
}

// Whether this token and those after it fill a page of the cache, in order.
bool fills_page(const PagedAttention& op, Int token) {
  if (token < 0 || token + kPageKeys > op.attention.tokens || op.slots[token] % kPageKeys) return false;
  for (Int key = 1; key < kPageKeys; ++key)
    if (op.slots[token + key] != op.slots[token] + key) return false;
  return true;
}

// Rotates a token and caches it. Where tokens fill a page, the first does it for all, in whole vectors.
template <class T>
void rotate_and_cache(const PagedAttention& op, Int token) {
  Attention a = op.attention;
  if constexpr (std::is_same_v<T, float> || std::is_same_v<T, BFloat16>) {
    if (const Int key = op.slots[token] % kPageKeys; !a.only_queries && fills_page(op, token - key)) {
      if (key) return;
      const int32_t page[] = {int32_t(token), int32_t(token + kPageKeys)};
      a.starts = page;
      for (Int row = page[0]; row < page[1]; ++row) rotate(a, row);
      for (const Side side : {kKeys, kValues})
        for (Int head = 0; head < a.kv_heads; ++head)
          FusedContext<T>{a, 0, head}.copy_page(side, 0, cache_page<T>(op, side, head, op.slots[token]));
      return;
    }
  }
  rotate(a, token);
  if (!a.only_queries) write_cache<T>(op, token);
}

Range chunks_seen(const Attention& a, const Visibility& visible, Range queries) {
  const Range first = visible.of(queries.first / group_size(a)), last = visible.of((queries.end - 1) / group_size(a));
  return {first.first / kChunkKeys, ceil_div(last.end, kChunkKeys)};
}

// A sequence's queries, in pieces small enough to keep all threads busy.
// Later queries come first, because in causal attention they take longest.
void divide_queries(const Attention& a, Int sequence, const Visibility& visible, Int threads, std::vector<Piece>& to) {
  const Int count = token_count(a, sequence) * group_size(a);
  const Int fitting = std::max(kQueryStep, kMostPieceQueries / ceil_div(a.head_size, 128));
  const Int most = std::clamp(a.tokens * a.query_heads / (4 * threads), kQueryStep, fitting);
  const Int size = round_up(ceil_div(count, ceil_div(count, most)), kQueryStep);
  for (Int first = (count - 1) / size * size; first >= 0; first -= size) {
    const Range queries{first, std::min(count, first + size)};
    for (Int head = 0; head < a.kv_heads; ++head)
      to.push_back({sequence, head, queries, chunks_seen(a, visible, queries), visible});
  }
}

// The tasks of paged attention, and the whole contexts that are divided among several of them.
struct Division {
  std::vector<Piece> pieces, divided;
  Int floats = 0;

  Division(const PagedAttention& op, Int threads) {
    const Attention& a = op.attention;
    std::vector<Piece> wholes;
    for (Int sequence = 0; sequence < a.sequences; ++sequence) {
      const Int length = op.context_lengths[sequence], tokens = token_count(a, sequence);
      const int32_t* last = op.last_visible ? op.last_visible + a.starts[sequence] : nullptr;
      const Visibility visible{length - tokens, length, (op.window ? op.window : length) - 1, 0, last};
      if (tokens) divide_queries(a, sequence, visible, threads, wholes);
    }
    Int work = 0;
    for (const Piece& whole : wholes) work += whole.chunks.size();
    const Int most = threads == 1 ? work : ceil_div(work, 4 * threads);
    for (Piece& whole : wholes) {
      const Int parts = ceil_div(whole.chunks.size(), most), chunk_floats = whole.queries.size() * partial_size(a);
      if (parts == 1 || whole.queries.size() > kFewQueries) {
        pieces.push_back(whole);
        continue;
      }
      whole.partials = floats;
      divided.push_back(whole);
      for (Int part = 0; part < parts; ++part) {
        pieces.push_back(
            {whole.sequence, whole.head, whole.queries, whole.chunks.part(part, parts), whole.visible, floats});
        floats += pieces.back().chunks.size() * chunk_floats;
      }
    }
  }
};

template <class Input, class T>
void attend_paged(const PagedAttention& op, Worker& worker) {
  const Attention& a = op.attention;
  worker.share(a.tokens, a.tokens > 64 ? kPageKeys : 4, [&](Int token) { rotate_and_cache<T>(op, token); });
  const Division division(op, worker.team.size);
  worker.share(division.pieces.size(), [&](Int task) {
    const Piece& piece = division.pieces[task];
    attend<Input>(a, piece, PagedContext<T>{op, piece.sequence, piece.head}, worker.team.workspace);
  });
  worker.share(division.divided.size(), [&](Int task) {
    const Piece& whole = division.divided[task];
    const Int count = whole.queries.size();
    float* totals = worker.team.workspace + whole.partials;
    for (Int chunk = 1; chunk < whole.chunks.size(); ++chunk)
      merge_partials(a, totals, totals + chunk * count * partial_size(a), count);
    write_results(a, whole, totals, PagedContext<T>{op, whole.sequence, whole.head}.factor(kValues));
  });
}

// How a tower's sequences are divided. A short one, such as a window, is one task, which reads its rows from memory
// once. A long one is rotated in a pass of its own. Products in bfloat16 are so fast that each piece cannot afford to
// copy its keys and values into pages, so that pass does it for all.
struct Tower {
  struct Step {
    Int sequence, first;
  };

  std::vector<Step> steps;  // of two pages, in the long sequences
  std::vector<Piece> pieces;
  std::vector<Int> whole, copied_at;
  Int floats = 0;

  Tower(const Attention& a, Int threads) {
    for (Int sequence = 0; sequence < a.sequences; ++sequence) {
      const Int length = token_count(a, sequence);
      copied_at.push_back(floats);
      if (length <= kMostWindowTokens && a.sequences >= 4 * threads) {
        if (length) whole.push_back(sequence);
      } else if (length) {
        for (Int first = 0; first < length; first += kPagePair) steps.push_back({sequence, first});
        divide_queries(a, sequence, {0, length, length, length}, threads, pieces);
        if (a.rounded) floats += a.kv_heads * round_up(length, kPagePair) * padded_size(a);
      }
    }
    // Threads then read the same pages at the same time.
    std::stable_sort(pieces.begin(), pieces.end(), [](const Piece& x, const Piece& y) {
      return std::pair(x.sequence, x.head) < std::pair(y.sequence, y.head);
    });
  }
};

template <class Input, class T>
void attend_packed(const Attention& a, Worker& worker) {
  constexpr bool kCopies = std::is_same_v<T, BFloat16>;
  const Tower tower(a, worker.team.size);
  const auto copied = [&](Int sequence, Int head) {
    const Int length = round_up(token_count(a, sequence), kPagePair);
    float* data = worker.team.workspace + tower.copied_at[sequence] + head * length * padded_size(a);
    return CopiedContext<T>{reinterpret_cast<T*>(data), length, page_size(a)};
  };
  const auto rotate_rows = [&](Int sequence, Range tokens) {
    for (Int token = tokens.first; token < std::min(tokens.end, token_count(a, sequence)); ++token)
      if (a.cos) rotate(a, a.starts[sequence] + token);
  };
  worker.share(tower.steps.size(), [&](Int task) {
    const auto [sequence, first] = tower.steps[task];
    rotate_rows(sequence, {first, first + kPagePair});
    for (Int page = first; kCopies && page < first + kPagePair; page += kPageKeys)
      for (const Side side : {kKeys, kValues})
        for (Int head = 0; head < a.kv_heads; ++head)
          FusedContext<T>{a, sequence, head}.copy_page(side, page, copied(sequence, head).page(side, page));
  });
  worker.share(tower.pieces.size(), [&](Int task) {
    const Piece& piece = tower.pieces[task];
    if constexpr (kCopies) {
      attend<Input>(a, piece, copied(piece.sequence, piece.head), nullptr);
    } else {
      attend<Input>(a, piece, FusedContext<T>{a, piece.sequence, piece.head}, nullptr);
    }
  });
  worker.share(tower.whole.size(), [&](Int task) {
    const Int sequence = tower.whole[task], length = token_count(a, sequence);
    rotate_rows(sequence, {0, length});
    for (Int head = 0; head < a.kv_heads; ++head) {
      const Piece piece{sequence, head, {0, length * group_size(a)}, {0, 1}, {0, length, length, length}};
      attend<Input>(a, piece, FusedContext<T>{a, sequence, head}, nullptr);
    }
  });
}

}  // namespace

Int workspace(const PackedAttention& op, Int threads) { return Tower(op.attention, threads).floats; }

void run(const PackedAttention& op, Worker& worker) {
  if constexpr (kBFloat16Dot) {
    if (op.attention.rounded) return attend_packed<BFloat16x2, BFloat16>(op.attention, worker);
  }
  attend_packed<float, float>(op.attention, worker);
}

const char* check(const PagedAttention& op) {
  const Attention& a = op.attention;
  const auto all_below = [](const auto* indices, Int count, Int limit) {
    return std::all_of(indices, indices + count, [&](Int index) { return 0 <= index && index < limit; });
  };
  if (const char* error = check_starts(a.starts, a.sequences, a.tokens)) return error;
  if (!all_below(op.slots, a.tokens, op.cache.slots)) return "a slot is outside the cache";
  for (Int sequence = 0; sequence < a.sequences; ++sequence) {
    const Int length = op.context_lengths[sequence], blocks = ceil_div(length, op.cache.block_size);
    if (length < token_count(a, sequence)) return "a context is shorter than its new tokens";
    if (blocks > op.table_width) return "a context is longer than its block table";
    const Int first = first_block(op, sequence), end = a.starts[sequence + 1];
    const int32_t* held = op.block_tables + sequence * op.table_stride + first;
    if (!all_below(held, blocks - first, op.cache.slots / op.cache.block_size)) return "a block is outside the cache";
    for (Int token = a.starts[sequence]; op.last_visible && token < end; ++token) {
      const Int last = op.last_visible[token], most = token + 1 < end ? op.last_visible[token + 1] : length - 1;
      if (last < length - (end - token) || last > most)
        return "last_visible must lie between a token and its context's end, and never fall";
    }
  }
  return nullptr;
}

Int workspace(const PagedAttention& op, Int threads) { return Division(op, threads).floats; }

void run(const PagedAttention& op, Worker& worker) {
  const auto in_format = [&]<class T>(T) {
    if constexpr (kBFloat16Dot && kTerms<T> == 2) {
      if (op.attention.rounded) return attend_paged<BFloat16x2, T>(op, worker);
    }
    attend_paged<float, T>(op, worker);
  };
  op.cache.format == Format::fp8 ? in_format(Fp8{}) : with_format(op.cache.format, in_format);
}

}  // namespace vlm
