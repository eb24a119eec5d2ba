// The entry points.
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "ops.h"
#include "panels.h"
#include "tile.h"

namespace vlm {
namespace {

void visit(const Kind* op, auto body) {
  switch (*op) {
    case Kind::pack: return body(*reinterpret_cast<const Pack*>(op));
    case Kind::lookup: return body(*reinterpret_cast<const Lookup*>(op));
    case Kind::linear: return body(*reinterpret_cast<const Linear*>(op));
    case Kind::norm: return body(*reinterpret_cast<const Norm*>(op));
    case Kind::norm_heads: return body(*reinterpret_cast<const NormHeads*>(op));
    case Kind::packed_attention: return body(*reinterpret_cast<const PackedAttention*>(op));
    case Kind::paged_attention: return body(*reinterpret_cast<const PagedAttention*>(op));
    case Kind::sample: return body(*reinterpret_cast<const Sample*>(op));
  }
}

}  // namespace

const char* vlm_run(const Kind* const* ops, Int count, Parallel parallel, Int threads) {
  const char* error = nullptr;
  Int floats = 0;
  for (Int i = 0; i < count; ++i) {
    visit(ops[i], [&](const auto& op) {
      error = check(op);
      if (!error) floats = std::max(floats, workspace(op));
    });
    if (error) return error;
  }

  static thread_local std::vector<float> shared;  // kept, so that its pages are not faulted in again
  if (Int(shared.size()) < floats) shared = std::vector<float>(floats);
  Team team{parallel ? threads : 1, shared.data()};
  auto work = [&] {
    Worker worker(team);
    for (Int i = 0; i < count; ++i) visit(ops[i], [&](const auto& op) { run(op, worker); });
  };
  if (team.size == 1) {
    work();
  } else {
    parallel([](void* body) { (*static_cast<decltype(work)*>(body))(); }, &work, team.size, 0);
  }
  return nullptr;
}

Int vlm_lanes() { return kLanes; }

Int vlm_cpu_features() {
#ifdef __x86_64__
  // Every CPU with AVX2 and FMA has F16C, which older compilers cannot ask about. Nor can they about the last two here.
  unsigned eax = 0, unused;
  __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused);
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool avx512_vnni = __builtin_cpu_supports("avx512vnni"), amd = __builtin_cpu_is("amd");
  const bool avx_vnni = eax >> 4 & 1, avx512_bf16 = eax >> 5 & 1;
  return avx2 | avx512 << 1 | avx_vnni << 2 | avx512_vnni << 3 | avx512_bf16 << 4 | amd << 5;
#else
  return 0;
#endif
}

Int vlm_multiply_adds(Int rounds, Format weights) {
  Int count = 0;
  with_weights(weights, [&]<class W>(W) {
    using Operand = typename Product<W>::Operand;
    volatile float opaque = 0.5f;
    Tile<kTileRows, kTileVectors, typename Product<W>::Sum> tile;
    tile.each([&]<class Sum>(Sum& sum, int, int) { sum = Sum(splat(opaque)); });
    const Operand factor = Operand(splat(opaque));
    // An integer product would be computed only once, unless the sum were a factor.
    for (Int i = 0; i < rounds; ++i) {
      tile.each([&](auto& sum, int, int) { sum = fma(kScaled<W> ? Operand(sum) : factor, factor, sum); });
    }
    tile.each([&](auto total, int, int) { opaque = sum(Vec(total)); });
    count = rounds * kTileRows * kTileVectors * kLanes * Product<W>::kFeatures;
  });
  return count;
}

float vlm_read(const float* data, Int count) {
  constexpr int kStreams = 4;
  const Int length = count / kStreams / kPair * kPair;
  Tile<kStreams, 2> tile{};
  for (Int i = 0; i < length; i += kPair) {
    tile.each([&](Vec& total, int stream, int v) {
      if (v == 0) prefetch(data + stream * length + i, kNearBytes);
      total += load(data + stream * length + i + v * kLanes);
    });
  }
  float result = 0;
  tile.each([&](Vec total, int, int) { result += sum(total); });
  return result;
}

}  // namespace vlm
