// Everything that only a GPU compiler understands. The tests put a plain C++ version in this file's place.
#pragma once

// Takes the threads per block and, optionally, how many blocks a multiprocessor must hold.
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define INLINE __device__ __forceinline__
// For a lambda. A large one may otherwise be called, and all that it refers to then lives in local memory.
#define INLINED __attribute__((always_inline))

INLINE unsigned char* shared_memory() {
    extern __shared__ __align__(16) unsigned char memory[];
    return memory;
}

// A barrier that also tells whether the condition holds in any thread.
INLINE bool any_in_block(bool condition) { return __syncthreads_or(condition); }

// From Hopper on, a kernel may start before the one ahead of it in the stream has finished. Nothing in global
// memory may be touched before this returns.
INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel take its place now and wait there. That pays only if it is small: a large one would
// settle unevenly in whatever room is left.
INLINE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE float float_from_bits(unsigned bits) { return __uint_as_float(bits); }
INLINE unsigned bits_of(float value) { return __float_as_uint(value); }

INLINE float float_from_half(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE unsigned short half_from_float(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// Ampere rounds two values in one instruction, and copies to shared memory without using registers.
#if __CUDA_ARCH__ >= 800
#define HAS_PAIRED_ROUNDING

INLINE unsigned half_pair_from_floats(float low, float high) {
    unsigned bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

INLINE unsigned bfloat_pair_from_floats(float low, float high) {
    unsigned bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

// Starts copying 16 aligned bytes from global to shared memory.
INLINE void start_copy(void* shared, const void* global) {
    const unsigned address = static_cast<unsigned>(__cvta_generic_to_shared(shared));
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(global) : "memory");
}

// Closes the group of copies started since the last call.
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the newest PENDING.
template <int PENDING>
INLINE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
#else
INLINE void start_copy(void* shared, const void* global) {
    *static_cast<uint4*>(shared) = *static_cast<const uint4*>(global);
}
INLINE void commit_copies() {}
template <int PENDING>
INLINE void wait_for_copies() {}
#endif
