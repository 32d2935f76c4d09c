// What the threads of a block tell each other about their columns, through the beginning of shared memory.
//
// Global memory is touched with one thread for each column. A thread that read or wrote its own eight would touch
// eight times as many cache lines, which costs a small layer more than its data does.
#pragma once
#include <norm_sweep.cuh>

// What the second sweep needs to know of a set.
struct alignas(2 * sizeof(Sum)) Pair { Sum first, second; };

template <class Parameter>
INLINE Sum value_or(const Parameter* values, unsigned channel, Sum otherwise) {
    return values ? widen(values[channel]) : otherwise;
}

// Gives each thread compute(column) for its own columns. The whole block must call it.
template <class Known, class Compute>
INLINE void look_up_columns(const Tiling& tiling, const Place& place, Known (&known)[COLUMNS], Compute compute) {
    if constexpr (COLUMNS == 1) {
        known[0] = place.is_inside() ? compute(place.column(), place.lane == 0) : Known{};
    } else {
        Known* table = reinterpret_cast<Known*>(shared_memory());
        const unsigned pitch = tiling.across | 1;
        for (unsigned c = threadIdx.x; c < place.slab_width; c += blockDim.x)
            table[c % COLUMNS * pitch + c / COLUMNS] = compute(place.slab_column + c, true);
        __syncthreads();
#pragma unroll
        for (int i = 0; i < COLUMNS; ++i) known[i] = table[i * pitch + place.side];
        __syncthreads();
    }
}

// Merges each of some lists into its first entry, in a fixed order. entry(list, index) gives a reference.
template <bool LISTS_ARE_NEIGHBOURS, class Entry>
INLINE void merge_lists(unsigned lists, unsigned length, Entry entry) {
    constexpr unsigned AT_ONCE = 8;
    while (length > 1) {
        const unsigned shorter = (length + AT_ONCE - 1) / AT_ONCE;
        for (unsigned job = threadIdx.x; job < lists * shorter; job += blockDim.x) {
            const unsigned list = LISTS_ARE_NEIGHBOURS ? job % lists : job / shorter;
            const unsigned index = LISTS_ARE_NEIGHBOURS ? job / lists : job % shorter;
            auto merged = entry(list, index);
#pragma unroll
            for (unsigned i = 1; i < AT_ONCE; ++i)
                if (index + i * shorter < length) merged.merge(entry(list, index + i * shorter));
            entry(list, index) = merged;
        }
        __syncthreads();
        length = shorter;
    }
}

// The place of the totals that a lane has for one of the block's columns.
template <class Totals>
INLINE Totals& totals_at(const Tiling& tiling, unsigned column, unsigned lane = 0) {
    const unsigned side = column / COLUMNS, thread = ACROSS_COLUMNS ? lane * tiling.across + side : side * tiling.along + lane;
    return reinterpret_cast<Totals*>(shared_memory())[column % COLUMNS * (blockDim.x | 1) + thread];
}

// Afterwards, the place of lane 0 has the totals of all lanes, for each column.
template <class Totals>
INLINE void merge_lanes(const Tiling& tiling, const Place& place, const Totals (&totals)[COLUMNS]) {
    const auto entry = [&](unsigned column, unsigned lane) INLINED -> Totals& { return totals_at<Totals>(tiling, column, lane); };
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) entry(place.side * COLUMNS + i, place.lane) = totals[i];
    __syncthreads();
    merge_lists<ACROSS_COLUMNS>(place.slab_width, tiling.along, entry);
}
