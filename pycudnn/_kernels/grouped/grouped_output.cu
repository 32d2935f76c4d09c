// The forward pass and the data gradient of narrow groups, stems and heads, on the tensor cores.
//
// The product's rows are 16 positions, whose terms come from the cells. The other factor, a warp's slice of the
// weights, stays in its registers. The outputs of a box are collected in shared memory and leave in whole chunks.
//
// A head has too few channels to fill a tile of columns. With LINES above 1, the columns are therefore its channels
// for each of the filter's rows and depths, and the kernel leaves float sums for grouped_lines.cu to add up.
#include <epilogue.cuh>
#include <grouped_weights.cuh>

struct Arguments : Residual<T> {
    const T* window;
    const T* weights;
    const BIAS_T* bias;
    T* output;
    float* lines;  // [column][pixel]
    double alpha, beta;
    Cut cut;
    CellLayout cells;
    BoxLayout outputs;
    int stage_bytes, cells_at, outputs_at, places_at;
};

// Where a position of the box has its window among the cells and its outputs among the box's, in bytes. Every box has
// the same places, so a table spares each tile the divisions. A bit of `phases` is set for each output that has room.
struct Place {
    int window, output;
    unsigned phases;
};

// What a lane keeps. Of a tile of sums it has the columns lane % 4 * 2 and the next.
struct Carried {
    WeightSlice weights;
    float bias[WARP_GROUPS][WARP_TILES][2], alpha;
};
using Sums = float[WARP_GROUPS][WARP_TILES][4];

struct Block {
    const Arguments& args;
    const Share share = {args.cut};
    const Window window = {args.cut, args.cells, args.window, share.window_channels};
    const Tensor<ALIGNED_OUTPUT> outputs = {args.cut, args.outputs};

    // The lane's first channel, counted from the block's.
    INLINE int own_channel() const { return share.own_group * GRID_WIDTH + share.own_column + share.lane % 4 * 2; }

    // Calls visit(group, tile, channel, has_both) for each of the lane's pairs of columns that exists. The channel is
    // counted from the lane's first.
    template <class Visit>
    INLINE void for_each_pair(Visit visit) const {
#pragma unroll
        for (int e = 0; e < WARP_GROUPS * WARP_TILES; ++e) {
            const int group = e / WARP_TILES, tile = e % WARP_TILES;
            const int column = share.own_column + 8 * tile + share.lane % 4 * 2;
            if (share.has(group, column))
                visit(group, tile, group * GRID_WIDTH + 8 * tile, GRID_WIDTH % 2 == 0 || share.has(group, column + 1));
        }
    }

    INLINE void load_bias(Carried& carried) const {
        for_each_pair([&](int group, int tile, int channel, bool has_both) {
            const BIAS_T* const pair = args.bias + share.grid_channels.begin + own_channel() + channel;
            carried.bias[group][tile][0] = widen(pair[0]);
            if (has_both) carried.bias[group][tile][1] = widen(pair[1]);
        });
    }

    // Commits a group of copies even past the last item, so that groups can be counted.
    INLINE void fetch(int index, int stage) const {
        if (index < args.cut.items) window.fetch(args.cut.item(index), stage * args.stage_bytes);
        commit_copies();
    }

    INLINE int term_bytes(Term term) const { return window.tap_bytes(term.tap) + 16 * term.chunk; }

    // The lanes from 16 on point at the second term of a pair.
    INLINE void multiply(Sums& sums, const Carried& carried, Phase phase, const unsigned char* cells) const {
#pragma unroll
        for (int index = 0; index < MOST_TERMS; index += 2) {
            if (index >= phase.terms()) continue;
            const bool is_pair = index + 1 < phase.terms();
            const int first = term_bytes(phase.term(index)), second = term_bytes(phase.term(index + is_pair));
#pragma unroll
            for (int group = 0; group < WARP_GROUPS; ++group) {
                const unsigned char* const row =
                    cells + share.lane / 16 * (second - first) + first + 16 * GROUP_CHUNKS * group;
                unsigned terms[4];
                if (is_pair) load_matrices<4, false>(row, terms);
                else load_matrices<2, false>(row, terms);
                const auto& weights = carried.weights[phase.number];
#pragma unroll
                for (int tile = 0; tile < WARP_TILES; ++tile) {
                    const unsigned both[] = {weights[index][group][tile], weights[index + is_pair][group][tile]};
                    const unsigned last_term[] = {terms[0], terms[1]}, last_weights[] = {both[0]};
                    if (is_pair) multiply_add(T{}, sums[group][tile], terms, both);
                    else multiply_add(T{}, sums[group][tile], last_term, last_weights);
                }
            }
        }
    }

    static INLINE Point in_output(Point position, Point phase = {}) {
        return {position.depth * Depths::PHASES + phase.depth, position.row * Rows::PHASES + phase.row,
                position.column * Columns::PHASES + phase.column};
    }
    INLINE Region region_of(Point corner) const {
        const Extents& box = args.cut.box;
        return outputs.region(share.grid_channels, in_output(corner),
                              in_output({box.depths, int(box.rows), int(box.columns)}));
    }
    INLINE int output_bytes(Point at) const {
        return sizeof(T) * (at.depth * outputs.pitch(outputs.DEPTH_OR_BATCH) + at.row * outputs.pitch(ROW) +
                            at.column * outputs.pitch(COLUMN));
    }

    INLINE void list_places() const {
        const Cut& cut = args.cut;
        const Region room = region_of({});
#pragma unroll 1
        for (int position = threadIdx.x; position < ceil_div(cut.positions, 16) * 16; position += THREADS) {
            const Point at = cut.box.point(smaller(position, cut.positions - 1));
            unsigned phases = 0;
#pragma unroll
            for (int number = 0; number < Phase::COUNT; ++number)
                phases |= (position < cut.positions && outputs.has(room, in_output(at, Phase{number}.point())))
                          << number;
            shared_at<Place>(args.places_at)[position] = {window.window_bytes(at), output_bytes(in_output(at)), phases};
        }
    }

    // Where a position's output lies in the tensor. It may lie past its end.
    INLINE Point pixel_of(const Item& item, int position, Phase phase) const {
        const Point own = args.cut.box.point(position), corner = item.corner;
        return in_output({corner.depth + own.depth, corner.row + own.row, corner.column + own.column}, phase.point());
    }

    // The output of one channel and pixel, from alpha * (sum + bias).
    INLINE float finished(float scaled, int n, int channel, Point at) const {
        const auto read = [&](const T* tensor) { return widen(*outputs.pixel_in_tensor(tensor, n, channel, at)); };
        const float beta = float(args.beta), residual = RESIDUAL ? read(args.residual()) : 0;
        return output_value<ACCUMULATE>(scaled, residual, beta, ACCUMULATE && beta != 0 ? read(args.output) : 0);
    }

    // These two take the upper or the lower half of the sums' rows, among which the lane has that position.
    INLINE void write_lines(const Sums& sums, int half, const Item& item, int position, Phase phase) const {
        const Point at = pixel_of(item, position, phase);
        if (!outputs.has(region_of(item.corner), at)) return;
        const int depths = outputs.size(outputs.DEPTH_OR_BATCH), rows = outputs.size(ROW),
                  columns = outputs.size(COLUMN);
        const Offset pixels = args.cut.images * depths * rows * columns;
        float* const pixel = args.lines + own_channel() * pixels +
                             (((item.n * depths + at.depth) * rows + at.row) * columns + at.column);
        for_each_pair([&](int, int tile, int column, bool has_both) {
            pixel[column * pixels] = sums[0][tile][2 * half];
            if (has_both) pixel[(column + 1) * pixels] = sums[0][tile][2 * half + 1];
        });
    }

    INLINE void collect(const Sums& sums, int half, const Item& item, int position, Phase phase, float alpha,
                        int bytes) const {
        const Point at = pixel_of(item, position, phase);
        if ((RESIDUAL || ACCUMULATE) && !outputs.has(region_of(item.corner), at)) return;
        const int pitch = sizeof(T) * outputs.channel_pitch();
        for_each_pair([&](int group, int tile, int channel, bool has_both) {
            float values[2];
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const int own = share.grid_channels.begin + own_channel() + channel + (has_both ? i : 0);
                values[i] = finished(alpha * sums[group][tile][2 * half + i], item.n, own, at);
            }
            const unsigned pair = narrow_pair(T{}, values[0], values[1]);
            if (ALIGNED_OUTPUT) {
                *shared_at<unsigned>(bytes + channel * pitch) = pair;
            } else {
                *shared_at<unsigned short>(bytes + channel * pitch) = (unsigned short)pair;
                if (has_both) *shared_at<unsigned short>(bytes + (channel + 1) * pitch) = (unsigned short)(pair >> 16);
            }
        });
    }

    // One sum over the channels of its own group, without those that are joined with it. `cells` begins with the
    // joined group's. It stops at the first NaN, which no later term can change.
    INLINE float sum_by_terms(const unsigned char* cells, Phase phase, unsigned channel) const {
        constexpr int OWN_WINDOW = WINDOW_WIDTH / JOINED, OWN_GRID = GRID_WIDTH / JOINED;
        float sum = BIAS ? widen(args.bias[channel]) : 0;
#pragma unroll 1
        for (int index = 0; index < phase.terms() && !is_nan(sum); ++index) {
            const Term term = phase.term(index);
#pragma unroll 1
            for (int element = 0; element < 8 && term.has(element); ++element) {
                const unsigned in_window = channel / GRID_WIDTH * WINDOW_WIDTH + term.channel(element);
                if (in_window / OWN_WINDOW != channel / OWN_GRID) continue;
                const unsigned x = GRID_IN_X ? channel : in_window, y = GRID_IN_X ? in_window : channel;
                const int place = place_in_row<TAPS, ROW_LENGTH>(x % X_WIDTH, term.tap_number(element));
                const T value = reinterpret_cast<const T*>(cells + term_bytes(term))[element];
                sum += widen(args.weights[y * ROW_LENGTH + place]) * widen(value);
            }
        }
        return sum;
    }

    // Computes the NaNs among the lane's outputs again, while they and their cells are still in shared memory.
    INLINE void recompute(const Item& item, const unsigned char* cells, int own_outputs) const {
        constexpr unsigned COLUMNS = 2 * WARP_TILES, PER_PHASE = WARP_GROUPS * COLUMNS;
#pragma unroll 1
        for (int position = 16 * share.team + opaque(share.lane) / 4; position < args.cut.positions;
             position += position & 8 ? 16 * BLOCK_TEAMS - 8 : 8) {
            const Place place = shared_at<Place>(args.places_at)[position];
#pragma unroll 1
            for (unsigned e = 0; e < Phase::COUNT * PER_PHASE; ++e) {
                const Phase phase = {int(e / PER_PHASE)};
                const int group = e / COLUMNS % WARP_GROUPS, column = e % COLUMNS / 2 * 8 + e % 2;
                const Point at = pixel_of(item, position, phase);
                if (!share.has(group, share.own_column + share.lane % 4 * 2 + column)) continue;
                if (!outputs.has(region_of(item.corner), at)) continue;
                const int own = group * GRID_WIDTH + column, channel = share.grid_channels.begin + own_channel() + own;
                T& output = shared_at<T>(own_outputs + place.output +
                                         output_bytes(phase.point()))[own * outputs.channel_pitch()];
                if (!is_nan(widen(output))) continue;
                const float sum = sum_by_terms(cells + place.window + 16 * GROUP_CHUNKS * group, phase, channel);
                narrow(finished(float(args.alpha) * sum, item.n, channel, at), output);
            }
        }
    }

    INLINE void compute(const Carried& carried, const Item& item, int cells_at) const {
        const int lead = ALIGNED_OUTPUT ? 0 : lead_of(outputs.corner(args.output, item.n, region_of(item.corner)));
        const int own_outputs =
            kept<int>(args.outputs_at + sizeof(T) * (lead + own_channel() * outputs.channel_pitch()));
        const unsigned char* const cells = shared_memory() + cells_at + 16 * GROUP_CHUNKS * share.own_group;
        // The zeros between joined groups carry a NaN or an infinity to all columns of a position, so one tells of all.
        float sample = 0;
#pragma unroll 1
        for (int first = 16 * share.team; first < args.cut.positions; first += 16 * BLOCK_TEAMS) {
            const Place* const places = shared_at<Place>(args.places_at) + first;
            const Place own[] = {places[share.lane / 4], places[share.lane / 4 + 8]};
            const unsigned char* const own_window = cells + places[share.lane % 16].window;
#pragma unroll
            for (int number = 0; number < Phase::COUNT; ++number) {
                const Phase phase = {number};
                Sums sums;
#pragma unroll
                for (int e = 0; e < 4 * WARP_GROUPS * WARP_TILES; ++e) {
                    const int group = e / 4 / WARP_TILES, tile = e / 4 % WARP_TILES;
                    sums[group][tile][e % 4] = carried.bias[group][tile][e % 2];
                }
                multiply(sums, carried, phase, own_window);
#pragma unroll
                for (int group = 0; group < WARP_GROUPS; ++group) sample += sums[group][0][0] * sums[group][0][2];
#pragma unroll
                for (int half = 0; half < 2; ++half) {
                    const int position = first + 8 * half + share.lane / 4;
                    if (!(own[half].phases >> number & 1)) continue;
                    const int bytes = own_outputs + own[half].output + output_bytes(phase.point());
                    if (WRITES_LINES) write_lines(sums, half, item, position, phase);
                    else collect(sums, half, item, position, phase, carried.alpha, bytes);
                }
            }
        }
        if constexpr (JOINED > 1)
            if (!is_finite(sample)) recompute(item, cells, own_outputs);
    }
};

KERNEL(THREADS, RESIDENT_BLOCKS) grouped_output(const Arguments args) {
    wait_for_previous_kernel();
    if (WRITES_LINES) admit_next_kernel();
    const Block block = {args};
    const Share& share = block.share;
    const int partitions = args.cut.partitions;
    const Weights weights = {share, args.weights, args.stage_bytes};
    weights.fetch();
    Carried carried = {};
    carried.alpha = kept(float(args.alpha));
    if (BIAS && share.is_active) block.load_bias(carried);
    block.fetch(share.partition, 0);
    wait_for_copies<1>();
    __syncthreads();
    if (share.is_active) weights.load(carried.weights);
    __syncthreads();
    block.list_places();
#pragma unroll 1
    for (int stage = 1; stage < STAGES; ++stage) block.fetch(share.partition + stage * partitions, stage);

    int stage = 0;
#pragma unroll 1
    for (int index = share.partition; index < args.cut.items; index += partitions) {
        const Item item = args.cut.item(index);
        wait_for_copies<STAGES - 1>();
        __syncthreads();
        if constexpr (Window::GATHERS) {
            block.window.gather(item, stage * args.stage_bytes, args.cells_at);
            __syncthreads();
            block.fetch(index + STAGES * partitions, stage);
        }
        if (share.is_active) block.compute(carried, item, Window::GATHERS ? args.cells_at : stage * args.stage_bytes);
        __syncthreads();
        if constexpr (!Window::GATHERS) block.fetch(index + STAGES * partitions, stage);
        if (!WRITES_LINES)
            block.outputs.flush(shared_at<T>(args.outputs_at), args.output, item.n, block.region_of(item.corner));
        stage = stage + 1 == STAGES ? 0 : stage + 1;
    }
}
