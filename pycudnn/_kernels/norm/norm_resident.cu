// A norm in one kernel: each block has whole sets to itself. As much of them as fits stays in shared memory between
// the two sweeps, and so is read only once.
#include <norm_pass.cuh>

KERNEL(THREADS, BLOCKS) norm_resident(const Arguments args) {
    const Layer& layer = args.layer;
    const Place place = place_of(args.tiling, DESCENDING);
    const unsigned sets = place.slab_width / layer.set_width;
    const Offset first_set = layer.set_of(place.sample, place.slab_column);
    // The pairs lie just before the vectors that are kept.
    Pair* pairs = reinterpret_cast<Pair*>(shared_memory() + args.tiling.kept_at) - sets;
    const auto entry = [&](unsigned set, unsigned column) INLINED -> Totals& {
        return totals_at<Totals>(args.tiling, set * layer.set_width + column);
    };
    wait_for_previous_kernel();

    sum_columns<true>(args, place);
    if (layer.set_width > 1 || layer.is_per_sample) {
        for (unsigned c = threadIdx.x; c < place.slab_width; c += blockDim.x)
            entry(0, c) = share_in_set(args, place.slab_column + c, entry(0, c));
        __syncthreads();
        merge_lists<false>(sets, layer.set_width, entry);
    }
    for (unsigned set = threadIdx.x; set < sets; set += blockDim.x) pairs[set] = finish_set(args, first_set + set, entry(set, 0));
    __syncthreads();
    second_sweep<true>(args, place, pairs, first_set);
}
