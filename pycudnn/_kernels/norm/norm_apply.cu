// The last of a split norm's three kernels, which writes y or dx. With fixed statistics it is the only one.
#include <norm_pass.cuh>

KERNEL(THREADS, BLOCKS) norm_apply(const Arguments args) {
    const Place place = place_of(args.tiling, ASCENDING);
    wait_for_previous_kernel();
    second_sweep<false>(args, place, args.pairs, 0);
}
