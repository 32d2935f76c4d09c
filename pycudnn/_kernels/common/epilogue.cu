// target = activation(scale * source + bias_scale * bias + residual) + beta * target, for packed tensors of one layout.
// source may be target. A null source or bias counts as 0.
//
// Macros: T and BIAS_T, the element types; VECTOR, elements per access; INDEX, an integer type that can count them;
// those of epilogue.cuh.
#include <epilogue.cuh>

using Sum = SumOf<T>;

struct Arguments : Residual<T> {
    const T* source;
    const BIAS_T* bias;
    T* target;
    double scale, bias_scale, beta;
    // Element e belongs to channel e / inner % channels.
    Offset count, channels, inner;
};

template <int COUNT>
INLINE void finish(const Arguments& args, Offset first) {
    Sum values[COUNT], residual[COUNT] = {}, old[COUNT];
    load<COUNT>(args.source + first, values, args.source != nullptr);
    if (RESIDUAL) load<COUNT>(args.residual() + first, residual);
    load<COUNT>(args.target + first, old, args.beta != 0);
    INDEX position = INDEX(first) % INDEX(args.inner);
    INDEX channel = INDEX(first) / INDEX(args.inner) % INDEX(args.channels);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
        const Sum bias = args.bias ? widen(args.bias[channel]) : 0;
        const Sum scaled = Sum(args.scale) * values[i] + Sum(args.bias_scale) * bias;
        values[i] = output_value<true>(scaled, residual[i], Sum(args.beta), old[i]);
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
