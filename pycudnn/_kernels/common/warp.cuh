// What the tensor-core kernels need of PTX, from Ampere on. The tests put a plain C++ version in this file's place.
//
// An 8x8 matrix of 16-bit elements is one word in each lane: lane l has row l / 4, columns l % 4 * 2 and the next.
// Sums lie likewise, in two floats.
#pragma once
#include <numeric.cuh>

INLINE float value_of_lane(float value, int lane) { return __shfl_sync(0xffffffffu, value, lane); }
INLINE bool all_in_warp(bool condition) { return __all_sync(0xffffffffu, condition); }

// The same value, which the assembler keeps in a register, since it cannot work it out again in a loop.
// The whole warp must call this.
template <class Value>
INLINE Value kept(Value value) { return __shfl_sync(0xffffffffu, value, threadIdx.x % 32); }

// Starts copying 16 aligned bytes to shared memory. If they are not `present`, it reads nothing and writes zeros.
INLINE void start_copy_or_zeros(void* shared, const void* global, bool present) {
    const unsigned address = static_cast<unsigned>(__cvta_generic_to_shared(shared));
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(global), "r"(present ? 16 : 0)
                 : "memory");
}

// The low or the high elements of two words, as a word.
INLINE unsigned low_halves(unsigned a, unsigned b) { return __byte_perm(a, b, 0x5410); }
INLINE unsigned high_halves(unsigned a, unsigned b) { return __byte_perm(a, b, 0x7632); }

// The same value, which the compiler can neither look into nor lift out of a loop.
INLINE int opaque(int value) {
    asm volatile("" : "+r"(value));
    return value;
}

// The assembler moves no instruction across this: it is a loop, although one that a positive argument never enters.
INLINE void end_stretch(int positive) {
    asm volatile("{ .reg .pred p; AGAIN: setp.le.s32 p, %0, 0; @p nanosleep.u32 0; @p bra.uni AGAIN; }"
                 ::"r"(positive));
}

// One store to global memory. Given an assignment under a condition, the compiler may make it one per word.
template <class Vector>
INLINE void store_whole(void* to, const Vector& vector) {
    const auto* words = vector.words;
    const auto address = __cvta_generic_to_global(to);
    if constexpr (sizeof vector == 16)
        asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words[0]), "r"(words[1]),
                     "r"(words[2]), "r"(words[3]));
    else if constexpr (sizeof vector == 8)
        asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(words[0]), "r"(words[1]));
    else *static_cast<Vector*>(to) = vector;
}

// Loads 2 or 4 matrices from shared memory. Lane l gives the 16 bytes of row l % 8 of matrix l / 8.
template <int COUNT, bool TRANSPOSED>
INLINE void load_matrices(const void* row, unsigned* to) {
    const unsigned address = static_cast<unsigned>(__cvta_generic_to_shared(row));
#define LOAD(MODIFIERS, OPERANDS, ...) \
    asm volatile("ldmatrix.sync.aligned.m8n8" MODIFIERS ".shared.b16 " OPERANDS : __VA_ARGS__ : "r"(address) : "memory")
#define LOAD_TWO(MODIFIER) LOAD(".x2" MODIFIER, "{%0, %1}, [%2];", "=r"(to[0]), "=r"(to[1]))
#define LOAD_FOUR(MODIFIER) \
    LOAD(".x4" MODIFIER, "{%0, %1, %2, %3}, [%4];", "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]))
    if constexpr (COUNT == 2 && TRANSPOSED) LOAD_TWO(".trans");
    else if constexpr (COUNT == 2) LOAD_TWO("");
    else if constexpr (TRANSPOSED) LOAD_FOUR(".trans");
    else LOAD_FOUR("");
}

// sums (16x8) += a (16xk) * b (kx8), for a k of 8 or 16. The matrices of `a` go down and then across; those of `b`
// are transposed. The first argument only selects the type.
#define DEFINE_MULTIPLY(ELEMENT, NAME)                                                                      \
    INLINE void multiply_add(ELEMENT, float (&sums)[4], const unsigned (&a)[2], const unsigned (&b)[1]) {   \
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32." NAME "." NAME ".f32 "                          \
            "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"                                           \
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                    \
            : "r"(a[0]), "r"(a[1]), "r"(b[0]));                                                             \
    }                                                                                                       \
    INLINE void multiply_add(ELEMENT, float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {   \
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." NAME "." NAME ".f32 "                         \
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                               \
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                    \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                            \
    }
DEFINE_MULTIPLY(Half, "f16")
DEFINE_MULTIPLY(BFloat16, "bf16")
