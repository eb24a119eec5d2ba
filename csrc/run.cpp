// The entry points.
#include <memory>

#include "ops.h"
#include "tile.h"

namespace vlm {
namespace {

void visit(const Kind* op, auto body) {
  switch (*op) {
    case Kind::pack: return body(*reinterpret_cast<const Pack*>(op));
    case Kind::lookup: return body(*reinterpret_cast<const Lookup*>(op));
    case Kind::linear: return body(*reinterpret_cast<const Linear*>(op));
    case Kind::norm: return body(*reinterpret_cast<const Norm*>(op));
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

  const std::unique_ptr<float[]> shared(new float[floats]);
  Team team{parallel ? threads : 1, shared.get()};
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

Int vlm_cpu_level() {
#ifdef __x86_64__
  // Every CPU with AVX2 and FMA has F16C, which older compilers cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? 2 : 1;
#else
  return 0;
#endif
}

Int vlm_multiply_adds(Int rounds) {
  volatile float opaque = 0.5f;
  const Vec half = splat(opaque);
  Tile<kTileRows, kTileVectors> tile;
  tile.each([&](Vec& sum, int, int) { sum = splat(opaque); });
  for (Int i = 0; i < rounds; ++i) tile.each([&](Vec& sum, int, int) { sum = fma(sum, half, half); });
  tile.each([&](Vec& total, int, int) { opaque = sum(total); });
  return rounds * kTileRows * kTileVectors * kLanes;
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
