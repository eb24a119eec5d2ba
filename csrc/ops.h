// What each operation provides. One thread calls `check` and `workspace`; then every thread calls `run`.
#pragma once

#include "team.h"

namespace vlm {

void run(const Pack&, Worker&);
void run(const Lookup&, Worker&);
void run(const Linear&, Worker&);
void run(const Norm&, Worker&);
void run(const NormHeads&, Worker&);
void run(const PackedAttention&, Worker&);
void run(const PagedAttention&, Worker&);
void run(const Sample&, Worker&);

// Null, or what is wrong with an index.
const char* check(const Lookup&);
const char* check(const PagedAttention&);
const char* check(const auto&) { return nullptr; }

// How many floats the threads need to pass between them.
Int workspace(const Linear&, Int threads);
Int workspace(const PagedAttention&, Int threads);
Int workspace(const auto&, Int) { return 0; }

}  // namespace vlm
