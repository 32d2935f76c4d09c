// The forward pass of a norm: y = activation((x - mean) * inv_std * weight + bias + residual).
//
// Macros, beside those of norm_sweep.cuh and epilogue.cuh: TRAINING, whether the statistics are those of x;
// PARAMETER_T, RUNNING_T and STATISTIC_T, the types of the weight and bias, of the running statistics, and of
// mean and inv_std.
#pragma once
#include <epilogue.cuh>
#include <norm_columns.cuh>

// The squares are taken about the mean, and the mean is kept as a sum of two numbers. So nothing is lost when the
// mean dwarfs the spread, or the spread the mean.
struct alignas(16) Totals {
    Sum count, near_mean, rest_of_mean, squares;

    // Makes the mean near_mean + offset. The rest takes only what near_mean cannot hold.
    INLINE void move_mean(Sum offset) {
        const Sum moved = near_mean + offset;
        rest_of_mean = offset - (moved - near_mean);
        near_mean = moved;
    }

    INLINE void merge(const Totals& other) {
        const Sum share = other.count > 0 ? other.count / (count + other.count) : 0;
        if (count == 0) near_mean = other.near_mean;
        const Sum gap = (other.near_mean - near_mean) + (other.rest_of_mean - rest_of_mean);
        move_mean(rest_of_mean + gap * share);
        squares += other.squares + gap * (gap * (count * share));
        count += other.count;
    }
};

// Any array but x and y may be null.
struct Arguments {
    const T *x, *residual;
    const PARAMETER_T *weight, *bias;
    const RUNNING_T *running_mean, *running_var;
    T* y;
    STATISTIC_T *mean, *inv_std;
    RUNNING_T *new_mean, *new_var;  // They may be the old ones.
    Totals* partials;               // [samples][partitions][columns]
    Pair* pairs;                    // the mean and inv_std of each set
    double momentum;
    Layer layer;
    Tiling tiling;
};

template <bool KEEPS>
INLINE void first_sweep(const Arguments& args, const Place& place, Totals (&totals)[COLUMNS]) {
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
            (ACROSS_COLUMNS ? sum[i % COLUMNS] : part) += distance;
            (ACROSS_COLUMNS ? squares[i % COLUMNS] : part_squares) += distance * distance;
        }
        if constexpr (!ACROSS_COLUMNS) sum[0] += part, squares[0] += part_squares;
        count += ACROSS_COLUMNS ? 1 : vector.end - vector.begin;
    });

    const Sum share = count ? 1 / Sum(count) : 0;
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) {
        const Sum offset = sum[i] * share;
        totals[i] = {Sum(count), origin[i], 0, squares[i] - offset * sum[i]};
        totals[i].move_mean(offset);
    }
}

// Returns what a column adds to the totals of its set.
INLINE Totals share_in_set(const Arguments&, unsigned, const Totals& totals) { return totals; }

INLINE Pair statistics_from(const Arguments& args, Sum mean, Sum variance) {
    return {mean, 1 / sqrt(variance + Sum(args.layer.eps))};
}

INLINE void write_statistics(const Arguments& args, Offset set, const Pair& statistics) {
    if (args.mean) narrow(statistics.first, args.mean[set]), narrow(statistics.second, args.inv_std[set]);
}

// Writes the results that belong to a set.
INLINE Pair finish_set(const Arguments& args, Offset set, const Totals& totals) {
    const Sum old_mean = value_or(args.running_mean, unsigned(set), 0);
    const Sum old_variance = value_or(args.running_var, unsigned(set), 0);
    const Sum size = Sum(args.layer.set_size), momentum = Sum(args.momentum), squares = relu(totals.squares);
    const Pair statistics = statistics_from(args, totals.near_mean + totals.rest_of_mean, squares / size);
    write_statistics(args, set, statistics);
    if (args.new_mean) {
        narrow(momentum * statistics.first + (1 - momentum) * old_mean, args.new_mean[set]);
        narrow(momentum * (squares / (size - 1)) + (1 - momentum) * old_variance, args.new_var[set]);
    }
    return statistics;
}

// `pairs` begins with that of `first_set`.
template <bool KEEPS>
INLINE void second_sweep(const Arguments& args, const Place& place, const Pair* pairs, Offset first_set) {
    struct Known { Sum mean, scale, bias; } known[COLUMNS];
    look_up_columns(args.tiling, place, known, [&](unsigned column, bool is_first) INLINED {
        const unsigned channel = args.layer.channel_of(column);
        const Sum weight = value_or(args.weight, channel, 1), bias = value_or(args.bias, channel, 0);
        const Pair statistics =
            TRAINING ? pairs[args.layer.set_of(place.sample, column) - first_set]
                     : statistics_from(args, widen(args.running_mean[channel]), widen(args.running_var[channel]));
        if (!TRAINING && is_first && place.partition == 0 && column == channel * args.layer.channel_width)
            write_statistics(args, channel, statistics);
        return Known{statistics.first, statistics.second * weight, bias};
    });

    const T* const inputs[] = {args.x, args.residual};
    sweep<ASCENDING, 1 + RESIDUAL, KEEPS>(args.tiling, place, inputs, [&](const Vector& vector, Packed* packs) INLINED {
        Sum values[VECTOR], residual[VECTOR];
        unpack(packs[0], values);
        unpack(packs[RESIDUAL], residual);
#pragma unroll
        for (int i = 0; i < VECTOR; ++i) {
            const Known& k = known[i % COLUMNS];
            values[i] = output_value<false, Sum>(fma(values[i] - k.mean, k.scale, k.bias), residual[i], 0, 0);
        }
        write(args.y, vector, values);
    });
}
