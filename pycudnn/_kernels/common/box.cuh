// Moves a box of a tensor between global and shared memory, in 16-byte chunks, in either layout.
//
// A box falls into *runs*, the longest stretches that are contiguous in the tensor: whole planes, bands of
// rows, or the channels of one pixel. Its pitches in shared memory equal the tensor's strides modulo 16
// bytes, so a chunk that is aligned on one side is aligned on the other. That is why odd widths, odd channel
// counts and misaligned tensors need no kernel of their own.
#pragma once
#include <axis.cuh>

enum { CHANNEL, DEPTH, ROW, COLUMN, AXES };

template <class Element>
constexpr int CHUNK = 16 / sizeof(Element);

// How many elements an address lies past a 16-byte boundary.
template <class Element>
INLINE int lead_of(const Element* address) {
    return int(reinterpret_cast<unsigned long long>(address) & 15) / int(sizeof(Element));
}

// Starts copying the chunk at element `at` of a run. A chunk that sticks out of the run is still copied whole
// if it stays within the tensor, [begin, end); runs lie far enough apart in shared memory for that.
template <class Element>
INLINE void fetch_chunk(Element* shared, const Element* run, int at, int length, const Element* begin,
                        const Element* end) {
    constexpr int N = CHUNK<Element>;
    if (run + at >= begin && run + at + N <= end) {
        start_copy(shared + at, run + at);
    } else {
#pragma unroll 1
        for (int i = larger(at, 0); i < smaller(at + N, length); ++i) shared[i] = run[i];
    }
}

struct Region { Range along[AXES]; };

// What a kernel for any size is told of a box, in the place of the constants below.
struct BoxLayout {
    int sizes[AXES], extents[AXES], pitches[AXES];
    // By level: how many elements of a run one step makes at the run's outermost level, and 0 at the others.
    int run_weights[AXES];
    int chunks_per_run;
    // A thread sweeps along one level outside the run, or along the run's chunks, which count as the last level.
    // `swept` is 1 there. So many teams of threads take turns.
    int swept[AXES], teams;
    // Where threads start: how many places there are in all, and along each level but the first.
    int starts;
    Divisor starts_along[AXES - 1];
};

// A *slice* is a tensor with gaps, but none along its innermost axis. These fields come with each launch, since they
// vary with the batch and a sequence's length.
struct Slice {
    Offset image, channel;  // strides
    Offset begin, end;      // of the memory that it spans, from its first element
};

// SIZES are the tensor's, EXTENTS the most that a box holds and PITCHES its strides in shared memory, each
// in the order of the enum above. The axes from RUN_LEVEL inward, counted in memory order, make one run.
// ALIGNED promises that every run begins and ends on a chunk. With a negative RUN_LEVEL, that and every constant
// of 0 come from a BoxLayout. For a slice, which can only be fetched, its own strides follow, and may be 0 or
// negative. Its runs need only begin on a chunk to be ALIGNED.
template <class Element, bool CHANNELS_LAST_, int THREADS_, int RUN_LEVEL, bool ALIGNED, int... SIZES_EXTENTS_PITCHES>
struct Box {
    static constexpr int N = CHUNK<Element>;
    static constexpr bool IS_FIXED = RUN_LEVEL >= 0, IS_SLICE = sizeof...(SIZES_EXTENTS_PITCHES) > 3 * AXES;
    // The host keeps a kernel for any size to images whose offsets fit an int.
    using Stride = typename Select<IS_FIXED, Offset, int>::Type;

    static constexpr int constant(int which) {
        const int all[] = {SIZES_EXTENTS_PITCHES...};
        return all[which];
    }
    static constexpr int fixed_extent(int axis) { return constant(AXES + axis); }
    static constexpr int axis_at(int level) { return CHANNELS_LAST_ ? (level + 1) % AXES : level; }
    static constexpr int extents(int from, int to) {
        int product = 1;
        for (int level = from; level < to; ++level) product *= fixed_extent(axis_at(level));
        return product;
    }

    static constexpr int longest_outer_level() {
        int longest = 0;
        for (int level = 1; level < RUN_LEVEL; ++level)
            if (fixed_extent(axis_at(level)) > fixed_extent(axis_at(longest))) longest = level;
        return longest;
    }

    int batch;
    int width;  // stands in for the columns' size of 0
    const BoxLayout* layout;
    const Slice* slice;

    INLINE int size(int axis) const {
        return constant(axis) ? constant(axis) : axis == COLUMN ? width : layout->sizes[axis];
    }
    INLINE int extent(int axis) const { return fixed_extent(axis) ? fixed_extent(axis) : layout->extents[axis]; }

    // The size that the box was laid out for: 0 if it was for any.
    INLINE int planned_size(int axis) const {
        return IS_FIXED || constant(axis) ? constant(axis) : layout->sizes[axis];
    }

    INLINE Stride stride(int axis) const {
        if constexpr (IS_SLICE)
            return axis == CHANNEL && !CHANNELS_LAST_ && !constant(COLUMN) ? slice->channel : constant(3 * AXES + axis);
        const Stride pixel = CHANNELS_LAST_ ? size(CHANNEL) : 1, row = pixel * size(COLUMN), plane = row * size(ROW);
        if (axis == CHANNEL) return CHANNELS_LAST_ ? 1 : plane * size(DEPTH);
        return axis == COLUMN ? pixel : axis == ROW ? row : plane;
    }

    INLINE Offset image() const {
        return IS_SLICE ? slice->image : Stride(size(CHANNEL)) * size(DEPTH) * size(ROW) * size(COLUMN);
    }

    INLINE int pitch(int axis) const {
        const int least = constant(2 * AXES + axis) ? constant(2 * AXES + axis) : layout->pitches[axis];
        const bool follows_width = axis == CHANNEL && !CHANNELS_LAST_ && planned_size(COLUMN) == 0;
        return follows_width ? least + (((IS_SLICE ? int(slice->channel) : width) - least) & (N - 1)) : least;
    }

    // An axis that fits whole is always taken whole, which leaves the compiler nothing to check.
    INLINE Region fitted(Region region) const {
#pragma unroll
        for (int axis = 0; axis < AXES; ++axis)
            if (extent(axis) == planned_size(axis)) region.along[axis] = {0, extent(axis)};
        return region;
    }

    template <class E>
    INLINE E* in_tensor(E* tensor, int n, int c, int d, int h, int w) const {
        return tensor + n * image() + c * stride(CHANNEL) + d * stride(DEPTH) + h * stride(ROW) + w * stride(COLUMN);
    }

    template <class E>
    INLINE E* corner(E* tensor, int n, const Region& region) const {
        const Range* r = region.along;
        return in_tensor(tensor, n, r[CHANNEL].begin, r[DEPTH].begin, r[ROW].begin, r[COLUMN].begin);
    }

    // Where the region's first element lies in a 16-byte aligned buffer.
    INLINE Element* corner_in(Element* buffer, const Element* tensor, int n, const Region& region) const {
        return ALIGNED ? buffer : buffer + lead_of(corner(tensor, n, region));
    }

    INLINE Element* in_shared(Element* first, const Region& region, int c, int d, int h, int w) const {
        const Range* r = region.along;
        return first + ((c - r[CHANNEL].begin) * pitch(CHANNEL) + (d - r[DEPTH].begin) * pitch(DEPTH) +
                        (h - r[ROW].begin) * pitch(ROW) + (w - r[COLUMN].begin) * pitch(COLUMN));
    }

    // Shares the region's chunks among the block: visit(run in shared memory, run in the tensor, at, length).
    // A chunk that needs no checks may go to move(chunk in shared memory, chunk in the tensor) instead. If it
    // `may_overhang`, that includes one that sticks out of its run.
    template <int UNROLL, class E, class Visit, class Move>
    INLINE void for_each_chunk(Element* buffer, E* tensor, int n, const Region& region, bool may_overhang, Visit visit,
                               Move move) const {
        E* const first = corner(tensor, n, region);
        Element* const first_shared = corner_in(buffer, tensor, n, region);
        const int length = run_length(region);
        const auto visit_chunk = [&](Element* shared, E* run, int chunk) {
            const int at = chunk * N - (ALIGNED ? 0 : lead_of(run));
            if (at < length && (ALIGNED || length > 0)) visit(shared, run, at, length);
        };
        if constexpr (IS_FIXED) sweep_chunks<UNROLL>(first_shared, first, region, visit_chunk);
        else sweep_by_layout(first_shared, first, region, may_overhang, visit_chunk, move);
    }

    INLINE int run_length(const Region& region) const {
        if constexpr (IS_FIXED) {
            constexpr int INNER = extents(RUN_LEVEL + 1, AXES);
            return region.along[axis_at(RUN_LEVEL)].count * INNER;
        } else {
            int length = 0;
#pragma unroll
            for (int level = 0; level < AXES; ++level)
                length += region.along[axis_at(level)].count * layout->run_weights[level];
            return length;
        }
    }

    // Dividing a number into coordinates costs more than the copy, so a thread does it once and then sweeps
    // along one level, where its next chunk is a constant distance away.
    template <int UNROLL, class E, class Visit>
    INLINE void sweep_chunks(Element* first_shared, E* first, const Region& region, Visit visit_chunk) const {
        constexpr int RUNS = extents(0, RUN_LEVEL);
        constexpr int CHUNKS_PER_RUN = ceil_div(extents(RUN_LEVEL, AXES) + (ALIGNED ? 0 : N - 1), N);
        if constexpr (RUNS == 1) {
            bool inside = true;
#pragma unroll
            for (int level = 0; level < RUN_LEVEL; ++level) inside &= region.along[axis_at(level)].count > 0;
            if (!inside) return;
#pragma unroll UNROLL
            for (int done = 0; done < CHUNKS_PER_RUN; done += THREADS_)
                visit_chunk(first_shared, first, done + threadIdx.x);
        } else {
            constexpr int SWEPT = axis_at(longest_outer_level()), LENGTH = fixed_extent(SWEPT);
            constexpr int STARTS = RUNS / LENGTH * CHUNKS_PER_RUN;
            // If there are threads to spare, several teams take turns along the swept axis.
            constexpr int TEAMS = clamp(THREADS_ / STARTS, 1, LENGTH);
#pragma unroll 1
            for (unsigned start = threadIdx.x; start < STARTS * TEAMS; start += THREADS_) {
                const int team = TEAMS > 1 ? start / STARTS : 0;
                unsigned rest = (TEAMS > 1 ? start % STARTS : start) / CHUNKS_PER_RUN;
                int count = region.along[SWEPT].count - team;
                E* run = first + team * stride(SWEPT);
                Element* shared = first_shared + team * pitch(SWEPT);
#pragma unroll
                for (int level = RUN_LEVEL - 1; level >= 0; --level) {
                    const int axis = axis_at(level), index = rest % extent(axis);
                    if (axis == SWEPT) continue;
                    rest /= extent(axis);
                    if (index >= region.along[axis].count) count = 0;
                    run += index * stride(axis);
                    shared += index * pitch(axis);
                }
#pragma unroll UNROLL
                for (int step = 0; step < LENGTH; step += TEAMS)
                    if (step < count)
                        visit_chunk(shared + step * pitch(SWEPT), run + step * stride(SWEPT), start % CHUNKS_PER_RUN);
            }
        }
    }

    // The same, where the host has chosen the level.
    template <class E, class Visit, class Move>
    INLINE void sweep_by_layout(Element* first_shared, E* first, const Region& region, bool may_overhang,
                                Visit visit_chunk, Move move) const {
        const int teams = layout->teams, chunk_step = layout->swept[AXES - 1] * teams, elements = run_length(region);
        int length = layout->swept[AXES - 1] * layout->chunks_per_run, step = 0, shared_step = 0;
#pragma unroll
        for (int level = 0; level < AXES - 1; ++level) {
            const int axis = axis_at(level), is_swept = constant(axis) == 1 ? 0 : layout->swept[level];
            length += is_swept * region.along[axis].count;
            step += is_swept * teams * stride(axis);
            shared_step += is_swept * teams * pitch(axis);
        }
#pragma unroll 1
        for (unsigned start = threadIdx.x; start < unsigned(layout->starts); start += blockDim.x) {
            unsigned rest = start / layout->starts_along[AXES - 2];
            int chunk = start % layout->starts_along[AXES - 2], along = layout->swept[AXES - 1] * chunk;
            int offset = 0, shared_offset = 0;
            bool inside = true;
#pragma unroll
            for (int level = AXES - 2; level >= 0; --level) {
                const int axis = axis_at(level);
                if (constant(axis) == 1) continue;
                const bool is_outermost = level == 0 || (level == 1 && constant(axis_at(0)) == 1);
                const int index = is_outermost ? rest : rest % layout->starts_along[level - 1];
                rest = is_outermost ? 0 : rest / layout->starts_along[level - 1];
                inside &= index < region.along[axis].count;
                along += layout->swept[level] * index;
                offset += index * stride(axis);
                shared_offset += index * pitch(axis);
            }
            if (!inside || elements == 0) continue;
            Element* shared = first_shared + shared_offset;
            const int lead = ALIGNED ? 0 : lead_of(first + offset), at = chunk * N - lead;
            if (ALIGNED || (step % N == 0 && (may_overhang || (lead | elements % N) == 0))) {
                // Every chunk of the sweep is whole, and a constant distance from the last.
                const int end = at >= elements ? 0 : chunk_step ? int(unsigned(lead + elements + N - 1) / N) : length;
                E* run = first + offset + at;
                shared += at;
#pragma unroll 1
                while (along < end) {
#pragma unroll
                    for (int i = 0; i < 4; ++i) {
                        if (along < end) move(shared, run);
                        along += teams, run += step + N * chunk_step, shared += shared_step + N * chunk_step;
                    }
                }
            } else {
#pragma unroll 1
                for (; along < length; along += teams) {
                    visit_chunk(shared, first + offset, chunk);
                    offset += step, shared += shared_step, chunk += chunk_step;
                }
            }
        }
    }

    // The element of a box that has the lowest address, or the highest.
    INLINE const Element* outermost(const Element* first, bool highest) const {
        const auto steps = [&](int axis) { return (IS_SLICE && stride(axis) < 0) != highest ? extent(axis) - 1 : 0; };
        return in_tensor(first, 0, steps(CHANNEL), steps(DEPTH), steps(ROW), steps(COLUMN));
    }

    // Starts copying the region into `buffer`.
    INLINE void fetch(Element* buffer, const Element* tensor, int n, const Region& region) const {
        constexpr bool HAS_WHOLE_CHUNKS = ALIGNED && (!IS_SLICE || extents(RUN_LEVEL, AXES) % N == 0);
        const Element* const begin = IS_SLICE ? tensor + slice->begin : tensor;
        const Element* const end = tensor + (IS_SLICE ? slice->end : batch * image());
        const Element* const first = corner(tensor, n, region);
        const Element* const lowest = outermost(first, false);
        const Element* const past = outermost(first, true) + 1;
        const bool is_inside = HAS_WHOLE_CHUNKS ||
                               (lowest - lead_of(lowest) >= begin && (lead_of(end) == 0 || past <= end - lead_of(end)));
        const auto move = [](Element* shared, const Element* chunk) { start_copy(shared, chunk); };
        const auto whole = [&](Element* shared, const Element* run, int at, int) { move(shared + at, run + at); };
        const auto checked = [&](Element* shared, const Element* run, int at, int length) {
            if (!IS_FIXED && is_inside) whole(shared, run, at, length);
            else fetch_chunk(shared, run, at, length, begin, end);
        };
        // A kernel for any size makes do with one loop, which compiles sooner.
        if (IS_FIXED && is_inside) for_each_chunk<ALIGNED ? 16 : 4>(buffer, tensor, n, region, true, whole, move);
        else for_each_chunk<1>(buffer, tensor, n, region, is_inside, checked, move);
    }

    // Copies `buffer` to the region, and touches nothing beside it.
    INLINE void flush(Element* buffer, Element* tensor, int n, const Region& region) const {
        const auto move = [](Element* shared, Element* chunk) {
            *reinterpret_cast<Pack<Element, N>*>(chunk) = *reinterpret_cast<Pack<Element, N>*>(shared);
        };
        const auto checked = [&](Element* shared, Element* run, int at, int length) {
            if (ALIGNED || (at >= 0 && at + N <= length)) {
                move(shared + at, run + at);
            } else {
#pragma unroll
                for (int i = 0; i < N; ++i)
                    if (unsigned(at + i) < unsigned(length)) run[at + i] = shared[at + i];
            }
        };
        for_each_chunk<ALIGNED ? 8 : 1>(buffer, tensor, n, region, false, checked, move);
    }
};
