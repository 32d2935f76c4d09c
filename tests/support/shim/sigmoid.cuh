// The host's version of pycudnn/_kernels/common/sigmoid.cuh.
#pragma once

inline float sigmoid(float z) { return 1 / (1 + __builtin_expf(-z)); }
inline double sigmoid(double z) { return 1 / (1 + __builtin_exp(-z)); }
