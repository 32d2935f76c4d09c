// The backward pass of a norm. With n = (x - mean) * inv_std, and dz the gradient of the activation's input:
//
//     dbias = sum(dz)    dweight = sum(dz * n)    dresidual = dz
//     dx = inv_std * (g - mean(g) - n * mean(g * n)), where g = dz * weight and the means are over a set
//
// With fixed statistics dx is inv_std * g, and the first sweep writes it.
//
// Macros: those of norm_forward.cuh, with RESIDUAL for whether the activation's input had one; FROM_OUTPUT, whether
// y is given, which tells the activation's slope; SECOND_DY, whether dy comes as two addends; WRITES_DZ;
// FROM_VARIANCE, whether `spread` is a variance rather than inv_std.
#pragma once
#include <activation_gradients.cuh>
#include <norm_sweep.cuh>

template <int COUNT>
struct Totals {
    Sum dz[COUNT], dz_n[COUNT];
    // With an odd number of words, a warp's totals lie in different banks of shared memory.
    Sum padding;

    INLINE void merge(const Totals& other) {
#pragma unroll
        for (int i = 0; i < COUNT; ++i) dz[i] += other.dz[i], dz_n[i] += other.dz_n[i];
    }

    INLINE Totals<1> column(int i) const { return {{dz[i]}, {dz_n[i]}}; }
};

// The weight, the bias and any result may be null.
struct Arguments {
    const T *x, *dy, *second_dy, *y_or_residual;
    const PARAMETER_T *weight, *bias;
    const STATISTIC_T *mean, *spread;
    T *dx, *dz;
    PARAMETER_T *dweight, *dbias;
    Totals<1>* partials;  // [samples][partitions][columns]
    Pair* pairs;          // the means of g and of g * n for each set
    Layer layer;
    Tiling tiling;
};

static_assert(WRITES_DZ || !(FROM_OUTPUT || RESIDUAL || SECOND_DY), "the second sweep reads only x and one gradient");

// What the forward pass knew of a thread's columns.
struct Coefficients {
    Sum mean[COLUMNS], inv_std[COLUMNS], scale[COLUMNS], bias[COLUMNS];

    INLINE Coefficients(const Arguments& args, const Place& place) {
#pragma unroll
        for (int i = 0; i < COLUMNS; ++i) {
            const unsigned channel = channel_of(args.layer, place, i);
            const Offset set = set_of(args.layer, place.sample, channel);
            const Sum spread = widen(args.spread[set]);
            mean[i] = widen(args.mean[set]);
            inv_std[i] = FROM_VARIANCE ? 1 / sqrt(spread + Sum(args.layer.eps)) : spread;
            scale[i] = inv_std[i] * value_or(args.weight, channel, 1);
            bias[i] = value_or(args.bias, channel, 0);
        }
    }

    // This gives the very bits of the forward pass, so both are on the same side of a kink.
    INLINE Sum normalized(Sum x, int c) const { return fma(x - mean[c], scale[c], bias[c]); }
};

template <bool KEEPS>
INLINE Totals<COLUMNS> first_sweep(const Arguments& args, const Place& place) {
    constexpr int INPUTS = 2 + SECOND_DY + (FROM_OUTPUT || RESIDUAL);
    const T* const inputs[] = {args.x, args.dy, SECOND_DY ? args.second_dy : args.y_or_residual, args.y_or_residual};
    const Coefficients known(args, place);
    Totals<COLUMNS> totals = {};
    sweep<DESCENDING, INPUTS, 2 * KEEPS>(args.tiling, place, inputs, [&](const Vector& vector, Packed* packs) INLINED {
        Sum x[VECTOR], dz[VECTOR], second_dy[VECTOR], last[VECTOR];
        unpack(packs[0], x);
        unpack(packs[1], dz);
        unpack(packs[1 + SECOND_DY], second_dy);
        unpack(packs[INPUTS - 1], last);
        // A vector of one column is summed on its own first, which keeps long sums accurate.
        Sum part = 0, part_n = 0;
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) {
            const int c = i % COLUMNS;
            const Sum z = FROM_OUTPUT ? last[i] : RESIDUAL ? known.normalized(x[i], c) + last[i] : known.normalized(x[i], c);
            dz[i] = GRADIENT_OF(ACTIVATION)(z, SECOND_DY ? dz[i] + second_dy[i] : dz[i]);
            if (!vector.has(i)) continue;
            (CHANNELS_LAST ? totals.dz[c] : part) += dz[i];
            (CHANNELS_LAST ? totals.dz_n[c] : part_n) += dz[i] * (x[i] - known.mean[c]);
        }
        if constexpr (!CHANNELS_LAST) totals.dz[0] += part, totals.dz_n[0] += part_n;
        if constexpr (WRITES_DZ) packs[1] = write(args.dz, vector, dz);
        if (!TRAINING && args.dx) {
#pragma unroll
            for (int i = 0; i < VECTOR; ++i) dz[i] *= known.scale[i % COLUMNS];
            write(args.dx, vector, dz);
        }
    });
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) totals.dz_n[i] *= known.inv_std[i];
    return totals;
}

INLINE Totals<1> weighted(const Arguments& args, unsigned channel, const Totals<1>& totals) {
    const Sum weight = value_or(args.weight, channel, 1);
    return {{weight * totals.dz[0]}, {weight * totals.dz_n[0]}};
}

// Returns what a channel adds to the totals of its set. A set that is a whole channel is weighted last.
INLINE Totals<1> share_in_set(const Arguments& args, unsigned channel, const Totals<1>& totals) {
    return args.layer.is_per_sample ? weighted(args, channel, totals) : totals;
}

// Writes the results that belong to a set.
INLINE Pair finish_set(const Arguments& args, Offset set, Totals<1> totals) {
    if (!args.layer.is_per_sample) {
        if (args.dbias) narrow(totals.dz[0], args.dbias[set]);
        if (args.dweight) narrow(totals.dz_n[0], args.dweight[set]);
        totals = weighted(args, unsigned(set), totals);
    }
    return {totals.dz[0] / Sum(args.layer.set_size), totals.dz_n[0] / Sum(args.layer.set_size)};
}

// `pairs` begins with that of `first_set`.
template <bool KEEPS>
INLINE void second_sweep(const Arguments& args, const Place& place, const Pair* pairs, Offset first_set) {
    // Without its totals, the first sweep is all that fixed statistics need.
    if constexpr (!TRAINING) return void(first_sweep<false>(args, place));
    if (!place.is_inside || !args.dx) return;
    const Coefficients known(args, place);
    Sum shift[COLUMNS], slope[COLUMNS];
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) {
        const Pair means = pairs[set_of(args.layer, place.sample, channel_of(args.layer, place, i)) - first_set];
        shift[i] = means.first * known.inv_std[i];
        slope[i] = means.second * known.inv_std[i] * known.inv_std[i];
    }

    const T* const inputs[] = {args.x, WRITES_DZ ? args.dz : args.dy};
    sweep<ASCENDING, 2, 2 * KEEPS>(args.tiling, place, inputs, [&](const Vector& vector, Packed* packs) INLINED {
        Sum x[VECTOR], values[VECTOR];
        unpack(packs[0], x);
        unpack(packs[1], values);
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) {
            const int c = i % COLUMNS;
            const Sum dz = WRITES_DZ ? values[i] : GRADIENT_OF(ACTIVATION)(known.normalized(x[i], c), values[i]);
            values[i] = dz * known.scale[c] - shift[c] - (x[i] - known.mean[c]) * slope[c];
        }
        write(args.dx, vector, values);
    });
}
