// The host's version of pycudnn/_kernels/common/platform.cuh: with it, the kernels compile as plain C++.
#pragma once
#include <string.h>

#define KERNEL(...) static void
#define INLINE inline
#define INLINED

struct Dimension { unsigned x; };
static Dimension threadIdx, blockIdx, blockDim, gridDim;

static void __syncthreads();
static void wait_for_warp();
static unsigned char* shared_memory();

inline bool any_in_block(bool condition) {
    static bool any;
    any = false;
    __syncthreads();
    any |= condition;
    __syncthreads();
    const bool result = any;
    __syncthreads();
    return result;
}

inline void wait_for_previous_kernel() {}
inline void admit_next_kernel() {}

inline float float_from_bits(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned bits_of(float value) { return __builtin_bit_cast(unsigned, value); }
inline float float_from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short half_from_float(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }

inline float erf(float z) { return __builtin_erff(z); }
inline double erf(double z) { return __builtin_erf(z); }
inline float exp(float z) { return __builtin_expf(z); }
inline double exp(double z) { return __builtin_exp(z); }
inline float sqrt(float z) { return __builtin_sqrtf(z); }
inline double sqrt(double z) { return __builtin_sqrt(z); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }

static void start_copy(void* shared, const void* global);
static void commit_copies();
static void land_copies(int groups_left_pending);
template <int PENDING>
void wait_for_copies() { land_copies(PENDING); }
