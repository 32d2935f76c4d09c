// The logistic function, to a few units in the last place. The tests put a plain C++ version in this file's place.
#pragma once
#include <platform.cuh>

// tanh.approx would take one instruction less, but has only 11 bits: too few for a float32 weight gradient.
INLINE float sigmoid(float z) {
    float power, reciprocal;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(-1.44269504f * z));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(1 + power));
    return reciprocal;
}

INLINE double sigmoid(double z) { return 1 / (1 + exp(-z)); }
