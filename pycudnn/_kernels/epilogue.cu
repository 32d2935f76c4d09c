// target = scale * source + bias_scale * bias + beta * target, for packed tensors of one layout.
// source may be target. A null source or bias counts as 0.
//
// Macros: T, the element type; VECTOR, elements per access; INDEX, an integer type that can count them.
#include <numeric.cuh>

using Sum = SumOf<T>;

struct Arguments {
    const T* source;
    const T* bias;
    T* target;
    double scale, bias_scale, beta;
    // Element e belongs to channel e / inner % channels.
    Offset count, channels, inner;
};

template <int COUNT>
INLINE void finish(const Arguments& args, Offset first) {
    Sum values[COUNT], old[COUNT];
    load<COUNT>(args.source + first, values, args.source != nullptr);
    load<COUNT>(args.target + first, old, args.beta != 0);
    INDEX position = INDEX(first) % INDEX(args.inner);
    INDEX channel = INDEX(first) / INDEX(args.inner) % INDEX(args.channels);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
        const Sum bias = args.bias ? widen(args.bias[channel]) : 0;
        values[i] = Sum(args.scale) * values[i] + Sum(args.bias_scale) * bias + Sum(args.beta) * old[i];
        if (++position == INDEX(args.inner)) {
            position = 0;
            if (++channel == INDEX(args.channels)) channel = 0;
        }
    }
    store<COUNT>(args.target + first, values);
}

KERNEL(256) epilogue(const Arguments args) {
    wait_for_previous_kernel();
    const Offset vectors = args.count / VECTOR;
    for (Offset v = thread_in_grid(); v < vectors; v += threads_in_grid()) finish<VECTOR>(args, v * VECTOR);
    if (const Offset tail = vectors * VECTOR + thread_in_grid(); tail < args.count) finish<1>(args, tail);
}
