// Picks the pass that a norm's kernel computes. Both headers define the same names.
//
// Macros: BACKWARD; THREADS, the most in a block; BLOCKS, how many of those a multiprocessor must hold.
#pragma once
#if BACKWARD
#include <norm_backward.cuh>
#else
#include <norm_forward.cuh>
#endif

INLINE void write_partials(const Arguments& args, const Place& place, const Totals<COLUMNS>& totals) {
    const Offset row = Offset(place.sample) * args.tiling.partitions + place.partition;
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) args.partials[row * args.tiling.columns + place.column + i] = totals.column(i);
}
