// Element types, their conversions, and vector loads and stores. No CUDA header is needed, so NVRTC is enough.
#pragma once
#include <platform.cuh>

using Offset = long long;

struct Half { unsigned short bits; };
struct BFloat16 { unsigned short bits; };

template <bool FIRST, class A, class B> struct Select { using Type = A; };
template <class A, class B> struct Select<false, A, B> { using Type = B; };

// Sums are kept in float, or in double for double.
template <class Element>
using SumOf = typename Select<sizeof(Element) == 8, double, float>::Type;

template <class N> constexpr N smaller(N a, N b) { return a < b ? a : b; }
template <class N> constexpr N larger(N a, N b) { return a < b ? b : a; }
template <class N> constexpr N clamp(N value, N low, N high) { return smaller(larger(value, low), high); }

template <class Sum> constexpr bool is_nan(Sum value) { return value != value; }
template <class Sum> constexpr bool is_finite(Sum value) { return !is_nan(value - value); }

// For a positive divisor and a numerator of either sign.
constexpr int floor_div(int a, int b) { return a >= 0 ? a / b : -((b - 1 - a) / b); }
constexpr int ceil_div(int a, int b) { return floor_div(a + b - 1, b); }

// A divisor that is known only at run time. For n below 2^31, n / value = n * multiplier >> shift: two instructions,
// where a division takes twenty.
struct Divisor {
    unsigned value, multiplier, shift;

    constexpr operator unsigned() const { return value; }
};
constexpr unsigned operator/(unsigned n, Divisor by) { return unsigned(1ull * n * by.multiplier >> by.shift); }
constexpr unsigned operator%(unsigned n, Divisor by) { return n - n / by * by.value; }

#ifndef HAS_PAIRED_ROUNDING
INLINE unsigned half_pair_from_floats(float low, float high) {
    return half_from_float(low) | unsigned(half_from_float(high)) << 16;
}

INLINE unsigned bfloat_from_float(float value) {
    const unsigned bits = bits_of(value);
    return is_nan(value) ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
}

INLINE unsigned bfloat_pair_from_floats(float low, float high) {
    return bfloat_from_float(low) | bfloat_from_float(high) << 16;
}
#endif

INLINE float widen(Half value) { return float_from_half(value.bits); }
INLINE float widen(BFloat16 value) { return float_from_bits(unsigned(value.bits) << 16); }
INLINE float widen(float value) { return value; }
INLINE double widen(double value) { return value; }

INLINE void narrow(float value, Half& to) { to.bits = half_from_float(value); }
INLINE void narrow(float value, BFloat16& to) { to.bits = (unsigned short)bfloat_pair_from_floats(value, 0.0f); }
INLINE void narrow(float value, float& to) { to = value; }
INLINE void narrow(double value, double& to) { to = value; }

// Two 16-bit elements in a word. The first argument only selects the type.
INLINE float widen_high(Half, unsigned pair) { return float_from_half((unsigned short)(pair >> 16)); }
INLINE float widen_high(BFloat16, unsigned pair) { return float_from_bits(pair & 0xffff0000u); }
INLINE unsigned narrow_pair(Half, float low, float high) { return half_pair_from_floats(low, high); }
INLINE unsigned narrow_pair(BFloat16, float low, float high) { return bfloat_pair_from_floats(low, high); }

// COUNT adjacent elements that move in one aligned access of up to 16 bytes.
template <class Element, int COUNT>
struct alignas(sizeof(Element) * COUNT) Pack {
    static constexpr bool PAIRS = sizeof(Element) == 2 && COUNT > 1;
    static constexpr int WORDS = PAIRS ? COUNT / 2 : COUNT;
    typename Select<PAIRS, unsigned, Element>::Type words[WORDS];
};

// Reads COUNT elements, or gives zeros without touching memory if they are not `present`.
template <int COUNT, class Element>
INLINE void load(const Element* from, SumOf<Element>* values, bool present = true) {
    using Packed = Pack<Element, COUNT>;
    Packed pack = {};
    if (present) pack = *reinterpret_cast<const Packed*>(from);
#pragma unroll
    for (int i = 0; i < Packed::WORDS; ++i) {
        if constexpr (Packed::PAIRS) {
            values[2 * i] = widen(Element{(unsigned short)pack.words[i]});
            values[2 * i + 1] = widen_high(Element{}, pack.words[i]);
        } else {
            values[i] = widen(pack.words[i]);
        }
    }
}

template <int COUNT, class Element>
INLINE void store(Element* to, const SumOf<Element>* values) {
    using Packed = Pack<Element, COUNT>;
    Packed pack;
#pragma unroll
    for (int i = 0; i < Packed::WORDS; ++i) {
        if constexpr (Packed::PAIRS) {
            pack.words[i] = narrow_pair(Element{}, values[2 * i], values[2 * i + 1]);
        } else {
            narrow(values[i], pack.words[i]);
        }
    }
    *reinterpret_cast<Packed*>(to) = pack;
}

// For loops in which the threads of a one-dimensional grid take turns.
INLINE Offset thread_in_grid() { return Offset(blockIdx.x) * blockDim.x + threadIdx.x; }
INLINE Offset threads_in_grid() { return Offset(gridDim.x) * blockDim.x; }

// Sums `value` over threads that are `spacing` apart, in a fixed order; the first `spacing` threads get the
// totals. blockDim.x / spacing is a power of two, and shared memory holds one Sum per thread.
template <class Sum>
INLINE Sum block_sum(Sum value, unsigned spacing) {
    Sum* sums = reinterpret_cast<Sum*>(shared_memory());
    for (unsigned half = blockDim.x / 2; half >= spacing; half /= 2) {
        if (threadIdx.x >= half && threadIdx.x < 2 * half) sums[threadIdx.x] = value;
        __syncthreads();
        if (threadIdx.x < half) value += sums[threadIdx.x + half];
    }
    return value;
}
