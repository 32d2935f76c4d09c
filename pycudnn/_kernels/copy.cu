// Copies between any two strided arrays, converting the type. Target elements past the end of a source axis
// become 0, so it also pads and crops.
//
// Macros: FROM and TO, the element types; RANK; SMALL, whether every count and offset fits in 31 bits.
#include <numeric.cuh>

using Index = Select<SMALL, int, Offset>::Type;

struct CopyAxis {
    Offset size, stride, source_size, source_stride;
    Divisor by_size;  // if SMALL
};

struct Arguments {
    const FROM* source;
    TO* target;
    Offset count;
    CopyAxis axes[RANK];  // the fastest first
};

KERNEL(256) copy(const Arguments args) {
    wait_for_previous_kernel();
#pragma unroll 4
    for (Offset element = thread_in_grid(); element < args.count; element += threads_in_grid()) {
        Index rest = Index(element), from = 0, to = 0;
        bool inside = true;
#pragma unroll
        for (int a = 0; a < RANK; ++a) {
            const CopyAxis& axis = args.axes[a];
            const Index outer = SMALL ? Index(unsigned(rest) / axis.by_size) : rest / axis.size;
            const Index index = rest - outer * Index(axis.size);
            rest = outer;
            inside &= index < Index(axis.source_size);
            from += inside ? index * Index(axis.source_stride) : 0;
            to += index * Index(axis.stride);
        }
        narrow(inside ? widen(args.source[from]) : 0, args.target[to]);
    }
}
