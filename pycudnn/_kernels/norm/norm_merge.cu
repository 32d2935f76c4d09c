// The second of a split norm's three kernels: merges the partial totals of each set in a fixed order.
// Its columns are the groups, and its steps are the partials of one of them.
#include <norm_pass.cuh>

static_assert(CHANNELS_LAST && VECTOR == 1);

KERNEL(THREADS, BLOCKS) norm_merge(const Arguments args) {
    constexpr int UNROLL = 4;
    const Layer& layer = args.layer;
    const Place place = place_of(args.tiling, ASCENDING);
    const unsigned steps = place.is_inside ? unsigned(args.tiling.steps) : 0;
    const Offset first_row = Offset(place.sample) * (steps / layer.group_size);
    wait_for_previous_kernel();
    admit_next_kernel();

    Totals<1> totals = {};
    for (unsigned first = place.lane; first < steps; first += UNROLL * args.tiling.along) {
        Totals<1> parts[UNROLL] = {};
#pragma unroll
        for (int u = 0; u < UNROLL; ++u) {
            const unsigned step = first + u * args.tiling.along;
            const unsigned channel = place.column * layer.group_size + step % layer.group_size;
            const Offset row = first_row + step / layer.group_size;
            if (step < steps) parts[u] = share_in_set(args, channel, args.partials[row * layer.channels + channel]);
        }
#pragma unroll
        for (int u = 0; u < UNROLL; ++u) totals.merge(parts[u]);
    }
    totals = merge_lanes(args.tiling, place, totals);
    if (place.lane == 0 && place.is_inside) {
        const Offset set = Offset(place.sample) * layer.groups + place.column;
        const Pair pair = finish_set(args, set, totals);
        if (args.pairs) args.pairs[set] = pair;
    }
}
