// What the kernels of the causal convolution share. y[t] = act(bias + sum over k of weight[k] * x[t - lag(k)]).
//
// Macros: T, WEIGHT_T and BIAS_T, the element types; WIDTH; DILATION; SILU; BIAS, whether there is one.
#pragma once
#include <numeric.cuh>
#include <sigmoid.cuh>

using Sum = SumOf<T>;

// The last tap meets the newest token.
constexpr int lag(int tap) { return (WIDTH - 1 - tap) * DILATION; }
// How many tokens a state holds.
constexpr int REACH = lag(0);

// Every operand is seen as [batch][channel][token], with any strides. An axis that it lacks has the stride 0.
struct Strides {
    Offset batch, channel, token;

    INLINE Offset of(Offset b, Offset c, Offset t) const { return b * batch + c * channel + t * token; }
};

// One channel's weights and bias, or their gradients.
struct Filter {
    Sum taps[WIDTH], bias;
};

template <class AnyArguments>
INLINE Filter load_filter(const AnyArguments& args, Offset channel) {
    Filter filter;
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) filter.taps[k] = widen(args.weight[args.weight_strides.of(0, channel, k)]);
    filter.bias = BIAS ? widen(args.bias[args.bias_strides.of(0, channel, 0)]) : 0;
    return filter;
}

INLINE Sum activated(Sum z) { return SILU ? z * sigmoid(z) : z; }

// The gradient before the activation, from that after it.
INLINE Sum through_activation(Sum dy, Sum z) {
    if (!SILU) return dy;
    const Sum s = sigmoid(z);
    return dy * s * (1 + z * (1 - s));
}
