// What each operation provides. One thread calls `check` and `workspace`; then every thread calls `run`.
#pragma once

#include "team.h"

namespace vlm {

void run(const Pack&, Worker&);
void run(const Lookup&, Worker&);
void run(const Linear&, Worker&);
void run(const Experts&, Worker&);
void run(const Elementwise&, Worker&);
void run(const Norm&, Worker&);
void run(const NormHeads&, Worker&);
void run(const PackedAttention&, Worker&);
void run(const PagedAttention&, Worker&);
void run(const DeltaRule&, Worker&);
void run(const Sample&, Worker&);

// Some panels of a product, on the calling thread.
void multiply_alone(const Linear&, Range panels);

// Null, or what is wrong with an index.
const char* check(const Lookup&);
const char* check(const PagedAttention&);
const char* check(const DeltaRule&);
const char* check(const auto&) { return nullptr; }

inline const char* check_starts(const int32_t* starts, Int sequences, Int tokens) {
  const bool rises = starts[0] == 0 && starts[sequences] == tokens && std::is_sorted(starts, starts + sequences + 1);
  return rises ? nullptr : "query_starts must rise from zero to the number of tokens";
}

// How many floats the threads need to pass between them.
Int workspace(const Linear&, Int threads);
Int workspace(const Experts&, Int threads);
Int workspace(const PackedAttention&, Int threads);
Int workspace(const PagedAttention&, Int threads);
Int workspace(const auto&, Int) { return 0; }

}  // namespace vlm
