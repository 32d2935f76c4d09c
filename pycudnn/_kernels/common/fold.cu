// The second stage of every reduction: adds the partitions' partial sums in a fixed order, then scales and
// rounds. No atomics anywhere, so the result repeats bit for bit.
//
// Macros: FIRST_T and SECOND_T, the types of the two results.
#include <epilogue.cuh>

using Sum = SumOf<FIRST_T>;

struct Arguments {
    const Sum* partials;  // [partitions][count]
    FIRST_T* first;       // takes the leading first_count sums
    SECOND_T* second;     // takes the rest
    double alpha, beta;
    Offset first_count, count;
    int partitions;
    int width;  // sums per block; the block's other threads share the partitions of those
};

KERNEL(512) fold(const Arguments args) {
    wait_for_previous_kernel();
    const Offset element = Offset(blockIdx.x) * args.width + threadIdx.x % args.width;
    Sum total = 0;
    if (element < args.count) {
#pragma unroll 8
        for (int p = threadIdx.x / args.width; p < args.partitions; p += blockDim.x / args.width)
            total += args.partials[p * args.count + element];
    }
    total = block_sum(total, args.width);
    if (int(threadIdx.x) < args.width && element < args.count) {
        total *= Sum(args.alpha);
        if (element < args.first_count) write_output(args.first[element], total, Sum(args.beta));
        else write_output(args.second[element - args.first_count], total, Sum(args.beta));
    }
}
