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
#include <norm_columns.cuh>

struct alignas(2 * sizeof(Sum)) Totals {
    Sum dz, dz_n;

    INLINE void merge(const Totals& other) { dz += other.dz, dz_n += other.dz_n; }
};

// The weight, the bias and any result may be null.
struct Arguments {
    const T *x, *dy, *second_dy, *y_or_residual;
    const PARAMETER_T *weight, *bias;
    const STATISTIC_T *mean, *spread;
    T *dx, *dz;
    PARAMETER_T *dweight, *dbias;
    Totals* partials;  // [samples][partitions][columns]
    Pair* pairs;       // the means of g and of g * n for each set
    Layer layer;
    Tiling tiling;
};

static_assert(WRITES_DZ || !(FROM_OUTPUT || RESIDUAL || SECOND_DY), "the second sweep reads only x and one gradient");

// What the forward pass knew of a column.
struct Forward {
    Sum mean, inv_std, scale, bias;

    // This gives the very bits of the forward pass, so both are on the same side of a kink.
    INLINE Sum normalized(Sum x) const { return fma(x - mean, scale, bias); }
};

INLINE Forward forward_at(const Arguments& args, unsigned sample, unsigned column) {
    const unsigned channel = args.layer.channel_of(column);
    const Offset set = args.layer.set_of(sample, column);
    const Sum mean = widen(args.mean[set]), spread = widen(args.spread[set]);
    const Sum weight = value_or(args.weight, channel, 1), bias = value_or(args.bias, channel, 0);
    const Sum inv_std = FROM_VARIANCE ? 1 / sqrt(spread + Sum(args.layer.eps)) : spread;
    return {mean, inv_std, inv_std * weight, bias};
}

template <bool KEEPS>
INLINE void first_sweep(const Arguments& args, const Place& place, Totals (&totals)[COLUMNS]) {
    constexpr int INPUTS = 2 + SECOND_DY + (FROM_OUTPUT || RESIDUAL);
    const T* const inputs[] = {args.x, args.dy, SECOND_DY ? args.second_dy : args.y_or_residual, args.y_or_residual};
    Forward known[COLUMNS];
    look_up_columns(args.tiling, place, known, [&](unsigned column, bool) INLINED { return forward_at(args, place.sample, column); });
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) totals[i] = {};

    sweep<DESCENDING, INPUTS, 2 * KEEPS>(args.tiling, place, inputs, [&](const Vector& vector, Packed* packs) INLINED {
        Sum x[VECTOR], dz[VECTOR], second_dy[VECTOR], last[VECTOR];
        unpack(packs[0], x);
        unpack(packs[1], dz);
        unpack(packs[1 + SECOND_DY], second_dy);
        unpack(packs[INPUTS - 1], last);
        // A vector of one column is summed on its own first, which keeps long sums accurate.
        Totals part = {};
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) {
            const Forward& k = known[i % COLUMNS];
            const Sum z = FROM_OUTPUT ? last[i] : RESIDUAL ? k.normalized(x[i]) + last[i] : k.normalized(x[i]);
            dz[i] = GRADIENT_OF(ACTIVATION)(z, SECOND_DY ? dz[i] + second_dy[i] : dz[i]);
            if (vector.has(i)) (ACROSS_COLUMNS ? totals[i % COLUMNS] : part).merge({dz[i], dz[i] * (x[i] - k.mean)});
        }
        if constexpr (!ACROSS_COLUMNS) totals[0].merge(part);
        if constexpr (WRITES_DZ) packs[1] = write(args.dz, vector, dz);
        if (!TRAINING && args.dx) {
#pragma unroll
            for (int i = 0; i < VECTOR; ++i) dz[i] *= known[i % COLUMNS].scale;
            write(args.dx, vector, dz);
        }
    });
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) totals[i].dz_n *= known[i].inv_std;
}

// Returns what a column adds to the totals of its set. A set that is a whole channel is weighted last.
INLINE Totals share_in_set(const Arguments& args, unsigned column, const Totals& totals) {
    const Sum weight = args.layer.is_per_sample ? value_or(args.weight, column, 1) : 1;
    return {weight * totals.dz, weight * totals.dz_n};
}

// Writes the results that belong to a set.
INLINE Pair finish_set(const Arguments& args, Offset set, const Totals& totals) {
    Sum weight = 1;
    if (!args.layer.is_per_sample) {
        weight = value_or(args.weight, unsigned(set), 1);
        if (args.dbias) narrow(totals.dz, args.dbias[set]);
        if (args.dweight) narrow(totals.dz_n, args.dweight[set]);
    }
    return {weight * totals.dz / Sum(args.layer.set_size), weight * totals.dz_n / Sum(args.layer.set_size)};
}

// `pairs` begins with that of `first_set`.
template <bool KEEPS>
INLINE void second_sweep(const Arguments& args, const Place& place, const Pair* pairs, Offset first_set) {
    if constexpr (!TRAINING) {
        // The first sweep is all that fixed statistics need. The compiler drops its totals.
        Totals unused[COLUMNS];
        return first_sweep<false>(args, place, unused);
    }
    if (!args.dx) return;
    struct Known { Forward forward; Sum shift, slope; } known[COLUMNS];
    look_up_columns(args.tiling, place, known, [&](unsigned column, bool) INLINED {
        const Pair means = pairs[args.layer.set_of(place.sample, column) - first_set];
        const Forward forward = forward_at(args, place.sample, column);
        return Known{forward, means.first * forward.inv_std, means.second * forward.inv_std * forward.inv_std};
    });

    const T* const inputs[] = {args.x, WRITES_DZ ? args.dz : args.dy};
    sweep<ASCENDING, 2, 2 * KEEPS>(args.tiling, place, inputs, [&](const Vector& vector, Packed* packs) INLINED {
        Sum x[VECTOR], values[VECTOR];
        unpack(packs[0], x);
        unpack(packs[1], values);
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) {
            const auto& [forward, shift, slope] = known[i % COLUMNS];
            const Sum dz = WRITES_DZ ? values[i] : GRADIENT_OF(ACTIVATION)(forward.normalized(x[i]), values[i]);
            values[i] = dz * forward.scale - shift - (x[i] - forward.mean) * slope;
        }
        write(args.dx, vector, values);
    });
}
