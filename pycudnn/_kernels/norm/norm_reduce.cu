// The first of a split norm's three kernels: each block sums its part of some columns.
#include <norm_pass.cuh>

KERNEL(THREADS, BLOCKS) norm_reduce(const Arguments args) {
    wait_for_previous_kernel();
    admit_next_kernel();  // the merge
    const Place place = place_of(args.tiling, DESCENDING);
    const Totals<COLUMNS> totals = merge_lanes(args.tiling, place, first_sweep<false>(args, place));
    if (place.lane == 0 && place.is_inside) write_partials(args, place, totals);
}
