// Lets verification look at a large tensor without moving it to the host.
//
// Macros: T, the element type; one of DIGEST, GATHER and SCATTER.
#include <numeric.cuh>

using Count = unsigned long long;

#ifdef DIGEST
struct Arguments {
    const T* tensor;
    Count* results;  // per block: a hash of the bits, and how many elements are not finite
    Offset count;
};

KERNEL(256) inspect(const Arguments args) {
    wait_for_previous_kernel();
    Count hash = 0, not_finite = 0;
    for (Offset element = thread_in_grid(); element < args.count; element += threads_in_grid()) {
        const T stored = args.tensor[element];
        Count bits = 0;
        memcpy(&bits, &stored, sizeof stored);
        bits = (bits + element * 0x9e3779b97f4a7c15ull) * 0xd6e8feb86659fd93ull;
        hash += bits ^ bits >> 29;
        not_finite += widen(stored) - widen(stored) != 0;
    }
    hash = block_sum(hash, 1);
    __syncthreads();
    not_finite = block_sum(not_finite, 1);
    if (threadIdx.x == 0) {
        args.results[2 * blockIdx.x] = hash;
        args.results[2 * blockIdx.x + 1] = not_finite;
    }
}
#else
// Moves all channels of some positions. A negative offset stands for a position in the padding.
struct Arguments {
    T* tensor;
    const Offset* offsets;
    double* rows;  // [positions][channels]
    Offset positions, channels, channel_stride;
};

KERNEL(256) inspect(const Arguments args) {
    wait_for_previous_kernel();
    for (Offset e = thread_in_grid(); e < args.positions * args.channels; e += threads_in_grid()) {
        const Offset first = args.offsets[e / args.channels], at = first + e % args.channels * args.channel_stride;
#ifdef GATHER
        args.rows[e] = first < 0 ? 0 : widen(args.tensor[at]);
#else
        narrow(SumOf<T>(args.rows[e]), args.tensor[at]);
#endif
    }
}
#endif
