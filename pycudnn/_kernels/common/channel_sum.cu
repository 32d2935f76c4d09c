// The first stage of the bias gradient: partial sums per channel of a tensor seen as [outer][channels][inner].
//
// Macros: T, the element type; VECTOR, elements per access; INTERLEAVED, whether inner is 1;
// INDEX, an integer type that can count the elements; SLICE_AXES, along how many axes the positions of a tensor with
// gaps lie, or 0 for a packed one; PIECE, how much of a vector one access to such a tensor can take.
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
#if SLICE_AXES
    Offset channel_stride;
    struct { Offset stride; Divisor size; } axes[SLICE_AXES];  // the fastest first
#endif
};

#if SLICE_AXES
INLINE void load_vector(const Arguments& args, Offset channel, unsigned step, Sum* values) {
#pragma unroll
    for (int i = 0; i < VECTOR; i += PIECE) {
        unsigned position = step * POSITIONS + i % POSITIONS;
        Offset at = channel * args.channel_stride + i % CHANNELS;
#pragma unroll
        for (int a = 0; a < SLICE_AXES; ++a) {
            at += (a == SLICE_AXES - 1 ? position : position % args.axes[a].size) * args.axes[a].stride;
            position = position / args.axes[a].size;
        }
        load<PIECE>(args.source + at, values + i);
    }
}
#else
INLINE void load_vector(const Arguments& args, Offset channel, INDEX step, Sum* values) {
    const INDEX per_plane = INDEX(args.inner / POSITIONS);
    const Offset outer = INTERLEAVED ? step : step / per_plane;
    const Offset within = INTERLEAVED ? 0 : step % per_plane * POSITIONS;
    load<VECTOR>(args.source + (outer * args.channels + channel) * args.inner + within, values);
}
#endif

KERNEL(256) channel_sum(const Arguments args) {
    wait_for_previous_kernel();
    admit_next_kernel();  // the fold
    const unsigned columns = gridDim.x / args.partitions, partition = blockIdx.x / columns;
    const unsigned rows = blockDim.x / args.width;
    const Offset channel = (Offset(blockIdx.x % columns) * args.width + threadIdx.x % args.width) * CHANNELS;
    const INDEX steps = INDEX(args.outer) * INDEX(args.inner / POSITIONS);

    Sum totals[CHANNELS] = {};
    if (channel < args.channels) {
#pragma unroll 4
        for (INDEX step = INDEX(partition) * rows + threadIdx.x / args.width; step < steps;
             step += INDEX(args.partitions) * rows) {
            Sum values[VECTOR];
            load_vector(args, channel, step, values);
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
