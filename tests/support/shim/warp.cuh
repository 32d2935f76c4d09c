// The host's version of pycudnn/_kernels/common/warp.cuh, after the fragment layouts of the PTX manual.
#pragma once
#include <numeric.cuh>

// Every lane shows the others its value. Two buffers take turns, since a lane may go on to the next exchange
// while the others still read this one.
template <class Value>
const Value* exchange(const Value& value) {
    static Value shown[2][32];
    static bool turn[1024];
    Value* buffer = shown[turn[threadIdx.x] ^= true];
    buffer[threadIdx.x % 32] = value;
    wait_for_warp();
    return buffer;
}

inline float value_of_lane(float value, int lane) { return exchange(value)[lane]; }
inline bool all_in_warp(bool condition) {
    const bool* lanes = exchange(condition);
    for (int lane = 0; lane < 32; ++lane) condition &= lanes[lane];
    return condition;
}
template <class Value>
Value kept(Value value) { return exchange(value)[threadIdx.x % 32]; }

inline void start_copy_or_zeros(void* shared, const void* global, bool present) {
    alignas(16) static const char zeros[16] = {};
    start_copy(shared, present ? global : zeros);
}

inline unsigned low_halves(unsigned a, unsigned b) { return (a & 0xffff) | b << 16; }
inline unsigned high_halves(unsigned a, unsigned b) { return a >> 16 | (b & 0xffff0000); }
inline int opaque(int value) { return value; }
inline void end_stretch(int) {}

template <class Vector>
void store_whole(void* to, const Vector& vector) { *static_cast<Vector*>(to) = vector; }

template <int COUNT, bool TRANSPOSED>
void load_matrices(const void* row, unsigned* to) {
    struct alignas(16) Row { unsigned short elements[8]; };
    const Row* rows = exchange(*static_cast<const Row*>(row));
    const int down = threadIdx.x % 32 / 4, across = threadIdx.x % 4 * 2;
    for (int m = 0; m < COUNT; ++m, rows += 8)
        to[m] = TRANSPOSED ? low_halves(rows[across].elements[down], rows[across + 1].elements[down])
                           : low_halves(rows[down].elements[across], rows[down].elements[across + 1]);
}

struct Factors { float a[4][2], b[2][2]; };

template <class Element, int DEPTH>
__attribute__((noinline, optimize("O2"), no_sanitize("address", "alignment", "bounds")))
void multiply_add(Element, float (&sums)[4], const unsigned (&a)[2 * DEPTH], const unsigned (&b)[DEPTH]) {
    Factors own;
    for (int e = 0; e < 2; ++e) {
        for (int m = 0; m < 2 * DEPTH; ++m) own.a[m][e] = widen(Element{(unsigned short)(a[m] >> 16 * e)});
        for (int m = 0; m < DEPTH; ++m) own.b[m][e] = widen(Element{(unsigned short)(b[m] >> 16 * e)});
    }
    const Factors* lanes = exchange(own);
    for (int s = 0; s < 4; ++s) {
        const Factors *row = lanes + threadIdx.x % 32 / 4 * 4, *column = lanes + (threadIdx.x % 4 * 2 + s % 2) * 4;
        for (int k = 0; k < 8 * DEPTH; ++k)
            sums[s] += row[k % 8 / 2].a[k / 8 * 2 + s / 2][k % 2] * column[k % 8 / 2].b[k / 8][k % 2];
    }
}
