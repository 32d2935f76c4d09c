// Copies between arrays whose fastest axes differ. A tile goes through shared memory, so that neighbouring threads
// read neighbouring elements, and write such too.
//
// Macros: BYTES, those of an element; ALONG, how many axes make the target's runs; ACROSS, how many others there are.
#include <numeric.cuh>

using Element = Select<BYTES == 2, unsigned short, Select<BYTES == 4, unsigned, unsigned long long>::Type>::Type;

constexpr int SIDE = 64, THREADS = 256, LINES_AT_ONCE = THREADS / SIDE;
// An odd number of banks.
constexpr int PITCH = SIDE + (BYTES == 2 ? 2 : 1);

struct Offsets { int source, target; };

struct TransposedAxis {
    Divisor size;
    Offsets stride;
};

struct Arguments {
    const Element* source;
    Element* target;
    int along_count, across_count;
    Divisor tiles_along;
    TransposedAxis along[ALONG], across[ACROSS];  // the fastest first: in the target, and in the source
};

template <int RANK>
INLINE Offsets offsets_of(unsigned number, const TransposedAxis (&axes)[RANK]) {
    Offsets offsets = {};
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
        const int index = number % axes[a].size;
        number = number / axes[a].size;
        offsets.source += index * axes[a].stride.source, offsets.target += index * axes[a].stride.target;
    }
    return offsets;
}

KERNEL(THREADS) transpose(const Arguments args) {
    Offsets* const along = reinterpret_cast<Offsets*>(shared_memory());
    Offsets* const across = along + SIDE;
    Element* const tile = reinterpret_cast<Element*>(across + SIDE);
    const int first_along = blockIdx.x % args.tiles_along * SIDE, first_across = blockIdx.x / args.tiles_along * SIDE;
    const int own = threadIdx.x % SIDE, first_line = threadIdx.x / SIDE;
    // Past the end, a number wraps around, so that reading needs no check.
    if (first_line == 0) along[own] = offsets_of(first_along + own, args.along);
    if (first_line == 1) across[own] = offsets_of(first_across + own, args.across);
    __syncthreads();
    wait_for_previous_kernel();

    Element values[SIDE / LINES_AT_ONCE];
    const Element* const from = args.source + across[own].source;
#pragma unroll
    for (int i = 0; i < SIDE / LINES_AT_ONCE; ++i) values[i] = from[along[first_line + i * LINES_AT_ONCE].source];
#pragma unroll
    for (int i = 0; i < SIDE / LINES_AT_ONCE; ++i) tile[(first_line + i * LINES_AT_ONCE) * PITCH + own] = values[i];
    __syncthreads();

    if (first_along + own >= args.along_count) return;
    Element* const to = args.target + along[own].target;
#pragma unroll
    for (int i = 0; i < SIDE / LINES_AT_ONCE; ++i) {
        const int line = first_line + i * LINES_AT_ONCE;
        if (first_across + line < args.across_count) to[across[line].target] = tile[own * PITCH + line];
    }
}
