// Copies between any two strided arrays, converting the type. Target elements past the end of a source axis
// become 0, so it also pads and crops.
//
// Macros: FROM and TO, the element types; VECTOR, how many move together, which every size and stride counts in; RANK;
// SMALL, whether every count and offset fits in 31 bits.
#include <numeric.cuh>

using Index = Select<SMALL, int, Offset>::Type;

constexpr int PER_THREAD = 4;

struct CopyAxis {
    Offset size, stride, source_size, source_stride;
    Divisor by_size;  // if SMALL
};

struct Arguments {
    const Pack<FROM, VECTOR>* source;
    Pack<TO, VECTOR>* target;
    Offset count;
    CopyAxis axes[RANK];  // the fastest first
};

KERNEL(256) copy(const Arguments args) {
    wait_for_previous_kernel();
    for (Offset first = thread_in_grid(); first < args.count; first += PER_THREAD * threads_in_grid()) {
        // All loads are under way before the first store.
        Pack<FROM, VECTOR> values[PER_THREAD] = {};
        Index places[PER_THREAD] = {};
#pragma unroll
        for (int i = 0; i < PER_THREAD; ++i) {
            if (first + i * threads_in_grid() >= args.count) continue;
            Index rest = Index(first + i * threads_in_grid()), from = 0;
            bool inside = true;
#pragma unroll
            for (int a = 0; a < RANK; ++a) {
                const CopyAxis& axis = args.axes[a];
                const Index outer = a == RANK - 1 ? 0 : SMALL ? Index(unsigned(rest) / axis.by_size) : rest / axis.size;
                const Index index = rest - outer * Index(axis.size);
                rest = outer;
                inside &= index < Index(axis.source_size);
                from += inside ? index * Index(axis.source_stride) : 0;
                places[i] += index * Index(axis.stride);
            }
            if (inside) values[i] = args.source[from];
        }
#pragma unroll
        for (int i = 0; i < PER_THREAD; ++i) {
            if (first + i * threads_in_grid() >= args.count) continue;
#if VECTOR > 1
            args.target[places[i]] = values[i];
#else
            narrow(widen(values[i].words[0]), args.target[places[i]].words[0]);
#endif
        }
    }
}
