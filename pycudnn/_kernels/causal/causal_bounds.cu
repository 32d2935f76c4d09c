// Puts cu_seqlens in range and in order: each offset becomes the largest so far, from 0 to the length.
//
// It is one block, in which each thread takes a run of offsets. Shared memory holds an int per thread.
//
// Macros: BOUND_T.
#include <numeric.cuh>

struct Arguments {
    const BOUND_T* given;
    int* bounds;
    Offset stride;
    int count, length;
};

KERNEL(256) causal_bounds(const Arguments args) {
    wait_for_previous_kernel();
    const int thread = threadIdx.x, run = ceil_div(args.count, blockDim.x);
    const int first = smaller(thread * run, args.count), end = smaller(first + run, args.count);
    int largest = 0;
    for (int i = first; i < end; ++i) largest = clamp<Offset>(args.given[i * args.stride], largest, args.length);

    int* const of_runs = reinterpret_cast<int*>(shared_memory());
    of_runs[thread] = largest;
    __syncthreads();
    largest = 0;
    for (int earlier = 0; earlier < thread; ++earlier) largest = larger(largest, of_runs[earlier]);
    for (int i = first; i < end; ++i)
        args.bounds[i] = largest = clamp<Offset>(args.given[i * args.stride], largest, args.length);
}
