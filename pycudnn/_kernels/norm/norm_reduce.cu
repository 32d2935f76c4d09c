// The first of a split norm's three kernels: each block sums its part of some columns.
#include <norm_pass.cuh>

KERNEL(THREADS, BLOCKS) norm_reduce(const Arguments args) {
    const Place place = place_of(args.tiling, DESCENDING);
    wait_for_previous_kernel();
    admit_next_kernel();  // the merge
    sum_columns<false>(args, place);
}
