// Fills memory with values spread over [-1, 1), for timing and checking. Zeros would run faster than data.
//
// Macros: T, the element type.
#include <numeric.cuh>

struct Arguments {
    T* target;
    Offset count, seed;
};

KERNEL(256) fill_random(const Arguments args) {
    wait_for_previous_kernel();
    for (Offset element = thread_in_grid(); element < args.count; element += threads_in_grid()) {
        unsigned hash = unsigned(element) * 0x9e3779b1u + unsigned(args.seed + 1) * 0x7feb352du;
        hash = (hash ^ hash >> 15) * 0x85ebca77u;
        narrow(SumOf<T>(int(hash ^ hash >> 13)) / 2147483648.0f, args.target[element]);
    }
}
