// For each activation of epilogue.cuh, the gradient of its input z from that of its output.
// At a kink each takes the side that PyTorch takes. A flat part gives 0 even for an infinite dy.
#pragma once
#include <epilogue.cuh>

#define JOIN_NAMES(FIRST, SECOND) FIRST##SECOND
#define GRADIENT_OF(NAME) JOIN_NAMES(NAME, _gradient)

template <class Sum> INLINE Sum identity_gradient(Sum, Sum dy) { return dy; }
template <class Sum> INLINE Sum relu_gradient(Sum z, Sum dy) { return z <= 0 ? 0 : dy; }
template <class Sum> INLINE Sum relu6_gradient(Sum z, Sum dy) { return z <= 0 || z >= 6 ? 0 : dy; }
template <class Sum> INLINE Sum leaky_relu_gradient(Sum z, Sum dy) { return z > 0 ? dy : dy * Sum(NEGATIVE_SLOPE); }

template <class Sum> INLINE Sum hardswish_gradient(Sum z, Sum dy) {
    return z <= -3 ? 0 : z >= 3 ? dy : dy * (z * Sum(1.0 / 3) + Sum(0.5));
}

template <class Sum> INLINE Sum silu_gradient(Sum z, Sum dy) {
    const Sum s = sigmoid(z);
    return dy * s * (1 + z * (1 - s));
}

template <class Sum> INLINE Sum gelu_gradient(Sum z, Sum dy) {
    const Sum density = Sum(0.39894228040143268) * exp(Sum(-0.5) * z * z);
    return dy * (Sum(0.5) * (1 + erf(Sum(0.70710678118654752) * z)) + z * density);
}

template <class Sum> INLINE Sum gelu_tanh_gradient(Sum z, Sum dy) {
    const Sum scaled = Sum(1.5957691216057308) * z, s = sigmoid(scaled * (1 + Sum(0.044715) * z * z));
    return dy * s * (1 + (1 - s) * scaled * (1 + Sum(3 * 0.044715) * z * z));
}
