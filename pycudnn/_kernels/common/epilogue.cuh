// The last step of every convolution: out = activation(alpha * (sum + bias) + residual) + beta * out.
// Each kernel applies alpha and the bias where that costs it least, and leaves the rest to this file.
//
// Macros, all optional: ACTIVATION, the name of one of the functions below; NEGATIVE_SLOPE, for leaky_relu; RESIDUAL,
// whether there is one.
#pragma once
#include <numeric.cuh>
#include <sigmoid.cuh>

#ifndef ACTIVATION
#define ACTIVATION identity
#endif
#ifndef NEGATIVE_SLOPE
#define NEGATIVE_SLOPE 0
#endif
#ifndef RESIDUAL
#define RESIDUAL 0
#endif

// A NaN passes through each of them, which it would not through fmax.
template <class Sum> INLINE Sum identity(Sum z) { return z; }
template <class Sum> INLINE Sum relu(Sum z) { return z < 0 ? 0 : z; }
template <class Sum> INLINE Sum relu6(Sum z) { return z > 6 ? 6 : relu(z); }
template <class Sum> INLINE Sum leaky_relu(Sum z) { return z > 0 ? z : z * Sum(NEGATIVE_SLOPE); }
template <class Sum> INLINE Sum silu(Sum z) { return z * sigmoid(z); }
template <class Sum> INLINE Sum hardswish(Sum z) { return z * (relu6(z + 3) * Sum(1.0 / 6)); }
template <class Sum> INLINE Sum gelu(Sum z) { return Sum(0.5) * z * (1 + erf(Sum(0.70710678118654752) * z)); }

// (1 + tanh(u)) / 2 is sigmoid(2 u).
template <class Sum> INLINE Sum gelu_tanh(Sum z) {
    return z * sigmoid(Sum(1.5957691216057308) * z * (1 + Sum(0.044715) * z * z));
}

// A kernel's Arguments derive from this, so they begin with the residual's address only if there is one.
template <class Element, bool GIVEN = RESIDUAL>
struct Residual {
    const Element* address;
    INLINE const Element* residual() const { return address; }
};
template <class Element>
struct Residual<Element, false> {
    INLINE const Element* residual() const { return nullptr; }
};

// `scaled` is alpha * (sum + bias). `residual` and `old` are ignored where there is none.
template <bool ACCUMULATES, class Sum>
INLINE Sum output_value(Sum scaled, Sum residual, Sum beta, Sum old) {
    const Sum activated = ACTIVATION(RESIDUAL ? scaled + residual : scaled);
    // Left to itself, the compiler fuses this in some variants of a kernel and not in others, whose bits then differ.
    return ACCUMULATES ? fma(beta, old, activated) : activated;
}

// One element of the output, which a beta of 0 does not read.
template <class Element, class Sum>
INLINE void write_output(Element& out, Sum scaled, Sum beta, Sum residual = 0) {
    narrow(beta == 0 ? output_value<false, Sum>(scaled, residual, 0, 0)
                     : output_value<true>(scaled, residual, beta, widen(out)), out);
}
