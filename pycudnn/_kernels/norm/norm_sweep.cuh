// How the threads of a norm's kernels walk over a tensor, in either layout.
//
// The tensor is seen as [samples][steps][columns]. A batch norm has one sample, which holds the whole batch.
// With ACROSS_COLUMNS, a step is a row of memory and a thread's vector spans several columns. That suits
// channels-last, where a column is a channel, and small planes, where it is one position of a channel.
// Otherwise a column is one channel, and a step is one vector of one of its planes.
// A thread keeps its columns, so what it knows of them stays in registers. A block has `across` threads that
// differ in their columns, times `along` lanes that share out the steps, with the lanes of the other partitions.
//
// Macros: T, the element type; VECTOR, elements per access; ACROSS_COLUMNS; RAGGED, whether planes may begin and end
// inside a vector; INDEX, an integer type that can count the steps; LOADS, how many a thread keeps in flight.
#pragma once
#include <numeric.cuh>

using Sum = SumOf<T>;
using Packed = Pack<T, VECTOR>;

// The columns of one thread. Element i of a vector belongs to its column i % COLUMNS.
constexpr int COLUMNS = ACROSS_COLUMNS ? VECTOR : 1;

// A set is the elements that share a mean and a variance: one channel of the batch, or one group of one sample.
struct Layer {
    double set_size, eps;
    // These count columns: those of all channels, of one set and of one channel.
    Divisor width, set_width, channel_width;
    unsigned sets_per_sample, is_per_sample;

    INLINE unsigned channel_of(unsigned column) const { return column % width / channel_width; }
    INLINE Offset set_of(unsigned sample, unsigned column) const {
        return Offset(sample) * sets_per_sample + column % width / set_width;
    }
};

struct Tiling {
    Offset steps, plane_size, plane_steps;
    // The same number, where the steps can be counted in 32 bits.
    Divisor by_plane_steps;
    // This is a multiple of the layer's width where several rows are seen as one step, to fill the vectors.
    unsigned columns;
    unsigned across, along, slabs, partitions;
    // Shared memory keeps a thread's vectors from this one on, beginning at that byte.
    unsigned first_kept, kept_at;
};

struct Place {
    unsigned sample, partition;
    // The block's first column, and how many it has.
    unsigned slab_column, slab_width;
    unsigned side, lane;

    INLINE unsigned column() const { return slab_column + side * COLUMNS; }
    INLINE bool is_inside() const { return side * COLUMNS < slab_width; }
};

// The first sweep runs from the end of the tensor, which its producer has left in L2. The second runs from the
// beginning, which the first has left there.
enum Order { DESCENDING, ASCENDING };

INLINE Place place_of(const Tiling& tiling, Order order) {
    const unsigned block = order == DESCENDING ? gridDim.x - 1 - blockIdx.x : blockIdx.x, row = block / tiling.slabs;
    const unsigned side = ACROSS_COLUMNS ? threadIdx.x % tiling.across : threadIdx.x / tiling.along;
    const unsigned lane = ACROSS_COLUMNS ? threadIdx.x / tiling.across : threadIdx.x % tiling.along;
    const unsigned first = block % tiling.slabs * tiling.across * COLUMNS;
    const unsigned width = smaller(tiling.across * COLUMNS, tiling.columns - first);
    return {row / tiling.partitions, row % tiling.partitions, first, width, side, lane};
}

// One aligned vector. Its elements from `begin` to before `end` are the thread's.
struct Vector {
    Offset at;
    int begin, end;

    INLINE bool exists() const { return !RAGGED || end > 0; }
    INLINE bool has(int i) const { return !RAGGED || (begin <= i && i < end); }
};

INLINE Vector vector_at(const Tiling& tiling, const Place& place, INDEX step) {
    if constexpr (ACROSS_COLUMNS)
        return {(place.sample * tiling.steps + step) * tiling.columns + place.column(), 0, VECTOR};
    const INDEX plane = sizeof step == 4 ? unsigned(step) / tiling.by_plane_steps : step / tiling.plane_steps;
    const Offset within = Offset(step - plane * INDEX(tiling.plane_steps)) * VECTOR;
    const Offset start = (Offset(place.sample + plane) * tiling.columns + place.column()) * tiling.plane_size;
    if constexpr (!RAGGED) return {start + within, 0, VECTOR};
    const int lead = int(start) & (VECTOR - 1);
    return {start - lead + within, within ? 0 : lead, int(smaller<Offset>(tiling.plane_size + lead - within, VECTOR))};
}

INLINE void unpack(const Packed& pack, Sum* values) { load<VECTOR>(reinterpret_cast<const T*>(&pack), values); }

// Returns the values as they were rounded.
INLINE Packed write(T* tensor, const Vector& vector, const Sum* values) {
    Packed pack;
    store<VECTOR>(reinterpret_cast<T*>(&pack), values);
    if (!RAGGED || vector.end - vector.begin == VECTOR) {
        *reinterpret_cast<Packed*>(tensor + vector.at) = pack;
    } else {
#pragma unroll
        for (int i = 0; i < VECTOR; ++i)
            if (vector.has(i)) narrow(values[i], tensor[vector.at + i]);
    }
    return pack;
}

// Calls visit(vector, packs) for each of the thread's vectors, with that vector of each of the first INPUTS inputs.
// The first KEPT of the packs, as the first sweep leaves them, reach the second through shared memory where they fit.
template <Order ORDER, int INPUTS, int KEPT, class Visit>
INLINE void sweep(const Tiling& tiling, const Place& place, const T* const* inputs, Visit visit) {
    constexpr int UNROLL = larger(LOADS / INPUTS, 1);
    const INDEX first = INDEX(place.partition) * tiling.along + place.lane, steps = INDEX(tiling.steps);
    const INDEX stride = INDEX(tiling.partitions) * tiling.along;
    const INDEX turns = place.is_inside() && first < steps ? (steps - first - 1) / stride + 1 : 0;
    const auto turn_of = [&](INDEX count) INLINED { return ORDER == DESCENDING ? turns - 1 - count : count; };
    const auto kept = [&](INDEX turn, int input) INLINED {
        const unsigned row = unsigned(turn - tiling.first_kept) * KEPT + input;
        return reinterpret_cast<Packed*>(shared_memory() + tiling.kept_at) + row * blockDim.x + threadIdx.x;
    };

    for (INDEX done = 0; done < turns; done += UNROLL) {
        Packed packs[UNROLL][INPUTS];
#pragma unroll
        for (int u = 0; u < UNROLL; ++u) {
            const INDEX turn = turn_of(done + u);
            const Vector vector = vector_at(tiling, place, first + turn * stride);
#pragma unroll
            for (int i = 0; i < INPUTS; ++i) {
                packs[u][i] = {};
                if (done + u >= turns || !vector.exists()) continue;
                if (ORDER == ASCENDING && i < KEPT && turn >= tiling.first_kept) packs[u][i] = *kept(turn, i);
                else packs[u][i] = *reinterpret_cast<const Packed*>(inputs[i] + vector.at);
            }
        }
#pragma unroll
        for (int u = 0; u < UNROLL; ++u) {
            const INDEX turn = turn_of(done + u);
            const Vector vector = vector_at(tiling, place, first + turn * stride);
            if (done + u >= turns || !vector.exists()) continue;
            visit(vector, packs[u]);
#pragma unroll
            for (int i = 0; i < KEPT; ++i)
                if (ORDER == DESCENDING && turn >= tiling.first_kept) *kept(turn, i) = packs[u][i];
        }
    }
}
