// The first stage of the bias gradient: partial sums per channel of a tensor seen as [outer][channels][inner].
//
// Macros: T, the element type; VECTOR, elements per access; INTERLEAVED, whether inner is 1;
// INDEX, an integer type that can count the elements.
#include <numeric.cuh>

using Sum = SumOf<T>;

// A vector runs along the channels if they are interleaved, and else along one channel.
constexpr int CHANNELS = INTERLEAVED ? VECTOR : 1;
constexpr int POSITIONS = INTERLEAVED ? 1 : VECTOR;

struct Arguments {
    const T* source;
    Sum* partials;  // [partitions][channels]
    Offset outer, channels, inner;
    int partitions;
    int width;  // threads of a block that lie side by side across the channels
};

KERNEL(256) channel_sum(const Arguments args) {
    wait_for_previous_kernel();
    admit_next_kernel();  // the fold
    const unsigned columns = gridDim.x / args.partitions, partition = blockIdx.x / columns;
    const unsigned rows = blockDim.x / args.width;
    const Offset channel = (Offset(blockIdx.x % columns) * args.width + threadIdx.x % args.width) * CHANNELS;
    const INDEX per_plane = INDEX(args.inner / POSITIONS), steps = INDEX(args.outer) * per_plane;

    Sum totals[CHANNELS] = {};
    if (channel < args.channels) {
#pragma unroll 4
        for (INDEX step = INDEX(partition) * rows + threadIdx.x / args.width; step < steps;
             step += INDEX(args.partitions) * rows) {
            const Offset outer = INTERLEAVED ? step : step / per_plane;
            const Offset within = INTERLEAVED ? 0 : step % per_plane * POSITIONS;
            Sum values[VECTOR];
            load<VECTOR>(args.source + (outer * args.channels + channel) * args.inner + within, values);
#pragma unroll
            for (int i = 0; i < VECTOR; ++i) totals[i % CHANNELS] += values[i];
        }
    }
#pragma unroll
    for (int i = 0; i < CHANNELS; ++i) {
        const Sum total = block_sum(totals[i], args.width);
        if (int(threadIdx.x) < args.width && channel < args.channels)
            args.partials[partition * args.channels + channel + i] = total;
        __syncthreads();
    }
}
