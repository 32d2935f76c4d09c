// A norm in one kernel: each block has whole sets to itself. As much of them as fits stays in shared memory between
// the two sweeps, and so is read only once.
#include <norm_pass.cuh>

KERNEL(THREADS, BLOCKS) norm_resident(const Arguments args) {
    const Layer& layer = args.layer;
    const Place place = place_of(args.tiling, DESCENDING);
    const unsigned slab_columns = smaller(args.tiling.across * COLUMNS, args.tiling.columns - place.slab_column);
    const Offset first_set = set_of(layer, place.sample, place.slab_column);
    Totals<1>* channels = reinterpret_cast<Totals<1>*>(shared_memory() + blockDim.x * sizeof(Totals<COLUMNS>));
    Pair* pairs = reinterpret_cast<Pair*>(channels + slab_columns);
    wait_for_previous_kernel();

    const Totals<COLUMNS> totals = merge_lanes(args.tiling, place, first_sweep<true>(args, place));
    if (place.lane == 0 && place.is_inside) {
        if (args.partials) write_partials(args, place, totals);
#pragma unroll
        for (int i = 0; i < COLUMNS; ++i)
            channels[place.column - place.slab_column + i] = share_in_set(args, place.column + i, totals.column(i));
    }
    __syncthreads();

    for (unsigned set = threadIdx.x; set < slab_columns / layer.group_size; set += blockDim.x) {
        const Totals<1>* group = channels + set * layer.group_size;
        Totals<1> merged = group[0];
        for (unsigned i = 1; i < layer.group_size; ++i) merged.merge(group[i]);
        pairs[set] = finish_set(args, first_set + set, merged);
    }
    __syncthreads();

    second_sweep<true>(args, place, pairs, first_set);
}
