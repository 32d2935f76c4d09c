// The host's version of pycudnn/_kernels/common/streaming.cuh.
#pragma once

template <class Packed>
Packed load_for_last_time(const Packed* from) { return *from; }
