// Filters and Gumbel noise, equal to those of vlm/kernels/reference.py.
#include <cmath>

#include "functions.h"
#include "ops.h"

namespace vlm {
namespace {

VLM_INLINE Vec exp(Vec x) { return exp2(x * kLog2E); }

// MurmurHash3's finaliser.
VLM_INLINE Bits mix(Bits x) {
  x = (x ^ x >> 16) * 0x85EBCA6B;
  x = (x ^ x >> 13) * 0xC2B2AE35;
  return x ^ x >> 16;
}

// The lowest score that has less than `budget` of weight above it. Scores are at most zero, so they are ordered by
// the bits of their magnitudes, and three histograms over those bits find the answer without a sort.
float cutoff(const float* scores, Int count, double budget, auto weight) {
  constexpr int kDigit = 11, kBuckets = 1 << kDigit;
  uint32_t found = 0;
  for (int shift = 2 * kDigit; shift >= 0; shift -= kDigit) {
    double buckets[kBuckets] = {};
    for (Int i = 0; i < count; ++i) {
      const uint32_t bucket = ((read<uint32_t>(scores + i) & 0x7FFFFFFF) >> shift) - (found >> shift);
      if (bucket < kBuckets) buckets[bucket] += weight(i);
    }
    int last = kBuckets - 1, chosen = 0;
    while (last > 0 && buckets[last] == 0) --last;
    while (chosen < last && (buckets[chosen] < budget || buckets[chosen] == 0)) budget -= buckets[chosen++];
    found |= uint32_t(chosen) << shift;
  }
  return -read<float>(&found);
}

// The token with the largest score plus noise, among those with a score and a weight no lower than the floors.
Int noisy_argmax(const float* scores, const float* weights, Int count, float lowest, float lightest, uint64_t key) {
  // Noise is at most -log(1 - u), so a token can pass the best only if its weight exceeds (1 - u) * exp(best).
  // Few do, and only they need logarithms. The first bar is below the top token with the least noise there is.
  float best = -kInfinity, bar = 0.05f;
  Int winner = 0;
  for (Int i = 0; i < count; i += kLanes) {
    const Bits bits = mix(mix((lane_numbers() + uint32_t(i)) ^ uint32_t(key)) ^ uint32_t(key >> 32));
    const Vec uniform = (__builtin_convertvector(Ints(bits >> 9), Vec) + 0.5f) * 0x1p-23f;
    const Vec margin = load(weights + i) - (1.0f - uniform) * bar;
    if (max(margin) <= 0) continue;
    for (Int lane = 0; lane < kLanes; ++lane) {
      const Int token = i + lane;
      if (!(margin[lane] > 0) || scores[token] < lowest || weights[token] < lightest) continue;
      const float noisy = scores[token] - std::log(-std::log(uniform[lane]));
      if (noisy <= best) continue;
      best = noisy;
      winner = token;
      bar = 0.99f * std::exp(best);
    }
  }
  return winner;
}

Int choose(const float* logits, Int count, const Draw& draw) {
  Vec tops = splat(-kInfinity);
  for (Int i = 0; i < count; i += kLanes) tops = max(load(logits + i, count - i, -kInfinity), tops);
  const float top = max(tops), temperature = draw.temperature;
  // With no number in the row at all, this gives the last token.
  if (temperature == 0 || std::isinf(top)) return std::find(logits, logits + count - 1, top) - logits;

  const Int padded = round_up(count, kLanes);
  float* scores = scratch(2 * padded);
  float* weights = scores + padded;
  for (Int i = 0; i < count; i += kLanes) {
    const Vec score = (load(logits + i, count - i, -kInfinity) - top) / temperature;
    store(scores + i, score == score ? score : splat(-kInfinity));
    store(weights + i, exp(load(scores + i)));
  }

  float lowest = -kInfinity;
  if (0 < draw.top_k && draw.top_k < count) lowest = cutoff(scores, count, draw.top_k, [](Int) { return 1; });
  if (draw.top_p < 1) {
    const auto kept_weight = [&](Int i) { return scores[i] >= lowest ? weights[i] : 0; };
    double total = 0;
    for (Int i = 0; i < count; ++i) total += kept_weight(i);
    lowest = cutoff(scores, count, draw.top_p * total, kept_weight);
  }
  return noisy_argmax(scores, weights, count, lowest, draw.min_p, draw.key);
}

}  // namespace

void run(const Sample& op, Worker& worker) {
  worker.share(op.rows,
               [&](Int row) { op.out[row] = choose(op.logits + row * op.vocabulary, op.vocabulary, op.draws[row]); });
}

}  // namespace vlm
