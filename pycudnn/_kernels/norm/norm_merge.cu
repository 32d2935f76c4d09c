// The second of a split norm's three kernels: merges the partial totals of each set in a fixed order.
// Its columns are the sets of a sample, and its steps are the partials of one of them.
#include <norm_pass.cuh>

static_assert(ACROSS_COLUMNS && VECTOR == 1);

KERNEL(THREADS, BLOCKS) norm_merge(const Arguments args) {
    constexpr int UNROLL = 4;
    const Layer& layer = args.layer;
    const Place place = place_of(args.tiling, ASCENDING);
    const unsigned steps = place.is_inside() ? unsigned(args.tiling.steps) : 0;
    const Offset first_row = Offset(place.sample) * (steps / layer.set_width);
    wait_for_previous_kernel();
    admit_next_kernel();

    Totals totals[1] = {};
    for (unsigned first = place.lane; first < steps; first += UNROLL * args.tiling.along) {
        Totals parts[UNROLL] = {};
#pragma unroll
        for (int u = 0; u < UNROLL; ++u) {
            const unsigned step = first + u * args.tiling.along;
            const unsigned column = place.column() * layer.set_width + step % layer.set_width;
            const Offset row = first_row + step / layer.set_width;
            if (step < steps) parts[u] = share_in_set(args, column, args.partials[row * layer.width + column]);
        }
#pragma unroll
        for (int u = 0; u < UNROLL; ++u) totals[0].merge(parts[u]);
    }
    merge_lanes(args.tiling, place, totals);
    if (place.lane == 0 && place.is_inside()) {
        const Offset set = Offset(place.sample) * layer.sets_per_sample + place.column();
        const Pair pair = finish_set(args, set, totals_at<Totals>(args.tiling, place.side));
        if (args.pairs) args.pairs[set] = pair;
    }
}
