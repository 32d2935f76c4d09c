// Picks the pass that a norm's kernel computes. Both headers define the same names.
//
// Macros: BACKWARD; THREADS, the most in a block; BLOCKS, how many of those a multiprocessor must hold.
#pragma once
#if BACKWARD
#include <norm_backward.cuh>
#else
#include <norm_forward.cuh>
#endif

// Sums the block's part of its columns. The totals are left in shared memory, and in the partials if there are any.
template <bool KEEPS>
INLINE void sum_columns(const Arguments& args, const Place& place) {
    Totals totals[COLUMNS];
    first_sweep<KEEPS>(args, place, totals);
    merge_lanes(args.tiling, place, totals);
    const Offset row = Offset(place.sample) * args.tiling.partitions + place.partition;
    for (unsigned c = threadIdx.x; args.partials && c < place.slab_width; c += blockDim.x)
        args.partials[row * args.tiling.columns + place.slab_column + c] = totals_at<Totals>(args.tiling, c);
}
