// The forward pass of a norm: y = activation((x - mean) * inv_std * weight + bias + residual).
//
// Macros, beside those of norm_sweep.cuh and epilogue.cuh: TRAINING, whether the statistics are those of x;
// PARAMETER_T, RUNNING_T and STATISTIC_T, the types of the weight and bias, of the running statistics, and of
// mean and inv_std.
#pragma once
#include <epilogue.cuh>
#include <norm_sweep.cuh>

// The squares are taken about the mean, so nothing cancels when the mean dwarfs the spread.
template <int COUNT>
struct Totals {
    Sum count, mean[COUNT], squares[COUNT];

    INLINE void merge(const Totals& other) {
        const Sum share = other.count > 0 ? other.count / (count + other.count) : 0, cross = count * share;
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
            const Sum gap = other.mean[i] - mean[i];
            mean[i] += gap * share;
            squares[i] += other.squares[i] + gap * (gap * cross);
        }
        count += other.count;
    }

    INLINE Totals<1> column(int i) const { return {count, {mean[i]}, {squares[i]}}; }
};

// Any array but x and y may be null.
struct Arguments {
    const T *x, *residual;
    const PARAMETER_T *weight, *bias;
    const RUNNING_T *running_mean, *running_var;
    T* y;
    STATISTIC_T *mean, *inv_std;
    RUNNING_T *new_mean, *new_var;  // They may be the old ones.
    Totals<1>* partials;  // [samples][partitions][columns]
    Pair* pairs;          // the mean and inv_std of each set
    double momentum;
    Layer layer;
    Tiling tiling;
};

template <bool KEEPS>
INLINE Totals<COLUMNS> first_sweep(const Arguments& args, const Place& place) {
    // A thread sums the distances from the first value that it meets, which is near the mean.
    Sum origin[COLUMNS] = {}, sum[COLUMNS] = {}, squares[COLUMNS] = {};
    unsigned count = 0;
    sweep<DESCENDING, 1, KEEPS>(args.tiling, place, &args.x, [&](const Vector& vector, Packed* packs) INLINED {
        Sum x[VECTOR];
        unpack(packs[0], x);
        if (count == 0) {
#pragma unroll
            for (int i = 0; i < VECTOR; ++i)
                if (vector.has(i)) origin[i % COLUMNS] = x[i];
        }
        // A vector of one column is summed on its own first, which keeps long sums accurate.
        Sum part = 0, part_squares = 0;
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) {
            const Sum distance = vector.has(i) ? x[i] - origin[i % COLUMNS] : 0;
            (CHANNELS_LAST ? sum[i % COLUMNS] : part) += distance;
            (CHANNELS_LAST ? squares[i % COLUMNS] : part_squares) += distance * distance;
        }
        if constexpr (!CHANNELS_LAST) sum[0] += part, squares[0] += part_squares;
        count += CHANNELS_LAST ? 1 : vector.end - vector.begin;
    });

    Totals<COLUMNS> totals = {Sum(count)};
    const Sum share = count ? 1 / Sum(count) : 0;
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) {
        totals.mean[i] = origin[i] + sum[i] * share;
        totals.squares[i] = squares[i] - sum[i] * share * sum[i];
    }
    return totals;
}

// Returns what a channel adds to the totals of its set.
INLINE Totals<1> share_in_set(const Arguments&, unsigned, const Totals<1>& totals) { return totals; }

INLINE Pair statistics_from(const Arguments& args, Sum mean, Sum variance) {
    return {mean, 1 / sqrt(variance + Sum(args.layer.eps))};
}

INLINE void write_statistics(const Arguments& args, Offset set, const Pair& statistics) {
    if (args.mean) narrow(statistics.first, args.mean[set]), narrow(statistics.second, args.inv_std[set]);
}

// Writes the results that belong to a set.
INLINE Pair finish_set(const Arguments& args, Offset set, const Totals<1>& totals) {
    const Sum size = Sum(args.layer.set_size), momentum = Sum(args.momentum), squares = relu(totals.squares[0]);
    const Pair statistics = statistics_from(args, totals.mean[0], squares / size);
    write_statistics(args, set, statistics);
    if (args.running_mean) {
        const Sum old_mean = widen(args.running_mean[set]), old_variance = widen(args.running_var[set]);
        narrow(momentum * totals.mean[0] + (1 - momentum) * old_mean, args.new_mean[set]);
        narrow(momentum * (squares / (size - 1)) + (1 - momentum) * old_variance, args.new_var[set]);
    }
    return statistics;
}

// `pairs` begins with that of `first_set`.
template <bool KEEPS>
INLINE void second_sweep(const Arguments& args, const Place& place, const Pair* pairs, Offset first_set) {
    if (!place.is_inside) return;
    Sum mean[COLUMNS], scale[COLUMNS], bias[COLUMNS];
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) {
        const unsigned channel = channel_of(args.layer, place, i);
        const Pair statistics =
            TRAINING ? pairs[set_of(args.layer, place.sample, channel) - first_set]
                     : statistics_from(args, widen(args.running_mean[channel]), widen(args.running_var[channel]));
        if (!TRAINING && place.partition == 0 && place.lane == 0 && channel == place.column + i)
            write_statistics(args, channel, statistics);
        mean[i] = statistics.first;
        scale[i] = statistics.second * value_or(args.weight, channel, 1);
        bias[i] = value_or(args.bias, channel, 0);
    }

    const T* const inputs[] = {args.x, args.residual};
    sweep<ASCENDING, 1 + RESIDUAL, KEEPS>(args.tiling, place, inputs, [&](const Vector& vector, Packed* packs) INLINED {
        Sum values[VECTOR], residual[VECTOR];
        unpack(packs[0], values);
        unpack(packs[RESIDUAL], residual);
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) {
            const int c = i % COLUMNS;
            values[i] = output_value<false, Sum>(fma(values[i] - mean[c], scale[c], bias[c]), residual[i], 0, 0);
        }
        write(args.y, vector, values);
    });
}
