// The filter gradient of narrow groups, stems and heads, on the tensor cores.
//
// The product's rows are a pair of terms and it sums over 16 positions, so both factors are read transposed. A warp
// keeps its slice of the gradient in registers until the block's last item. fold.cu then adds up the partitions.
// The grid is in the tensor with more channels: in dy, but for a head in x.
#include <grouped_terms.cuh>
#include <recompute.cuh>

using Given = Cells<Pointwise, Pointwise, Pointwise, GIVEN_CELLS>;

constexpr int TERMS = Phase{0}.terms(), PAIRS = ceil_div(ceil_div(TERMS, 2), TERM_SLICES);
constexpr int TAPS = Depths::TAPS * Rows::TAPS * Columns::TAPS, ROW_LENGTH = X_WIDTH * TAPS;
constexpr int GROUP_TILES = ceil_div(GRID_WIDTH, 8);

static_assert(Phase::COUNT == 1 && (!GRID_IN_X || COLUMN_BLOCKS == 1), "a block has whole rows of dw");

struct Arguments {
    const T* window;
    const T* given;
    float* partials;  // [partitions][dw]
    Cut cut;
    CellLayout window_cells, given_cells;
    // Within a stage, and then where gathered cells go.
    int stage_bytes, given_at, window_cells_at, given_cells_at;
};

using Sums = float[WARP_GROUPS][PAIRS][WARP_TILES][4];

struct Block {
    const Arguments& args;
    const Share share = {args.cut};
    const Window window = {args.cut, args.window_cells, args.window, share.window_channels};
    const Given given = {args.cut, args.given_cells, args.given, share.grid_channels};

    INLINE int term_index(int pair, int second) const { return 2 * (share.term_slice * PAIRS + pair) + second; }

    // Commits a group of copies even past the last item, so that groups can be counted.
    INLINE void fetch(int index, int stage) const {
        if (index < args.cut.items) {
            const Item item = args.cut.item(index);
            window.fetch(item, stage * args.stage_bytes);
            given.fetch(item, stage * args.stage_bytes + args.given_at);
        }
        commit_copies();
    }

    // Where the lane reads each of its pairs, from the start of a window. Past the last term, it repeats that.
    INLINE void locate_terms(int (&bytes)[PAIRS]) const {
#pragma unroll
        for (int pair = 0; pair < PAIRS; ++pair) {
            const Term term = Phase{0}.term(smaller(term_index(pair, share.lane / 8 % 2), TERMS - 1));
            bytes[pair] = window.tap_bytes(term.tap) + 16 * (GROUP_CHUNKS * share.own_group + term.chunk);
        }
    }

    // The given cells are in the positions' order. Zeros fill up the last 16, and nothing overwrites those.
    INLINE void fill_up_given(int given_at) const {
        const int first = args.cut.positions * Given::STEP_BYTES,
                  end = ceil_div(args.cut.positions, 16) * 16 * Given::STEP_BYTES;
#pragma unroll 1
        for (int at = first + 16 * threadIdx.x; at < end; at += 16 * THREADS)
            *shared_at<Given::Chunk>(given_at + at) = {};
    }

    INLINE void compute(Sums& sums, const int (&term_bytes)[PAIRS], int window_at, int given_at) const {
        const Cut& cut = args.cut;
#pragma unroll 1
        for (int first = 16 * share.team; first < cut.positions; first += 16 * BLOCK_TEAMS) {
            const int position = smaller(first + share.lane / 16 * 8 + share.lane % 8, cut.positions - 1);
            const unsigned char* const terms_at =
                shared_memory() + window_at + window.window_bytes(cut.box.point(position));
            const unsigned char* const cell =
                shared_memory() + given_at + (first + share.lane % 16) * Given::STEP_BYTES;
            unsigned columns[WARP_GROUPS * WARP_TILES + 1][2];
#pragma unroll
            for (int e = 0; e < WARP_GROUPS * WARP_TILES; e += 2) {
                const int own = e + share.lane / 16, tile = share.own_column / 8 + own % WARP_TILES;
                const int chunk = smaller((share.own_group + own / WARP_TILES) * GROUP_TILES + tile, Given::CHUNKS - 1);
                if (e + 1 < WARP_GROUPS * WARP_TILES) load_matrices<4, true>(cell + 16 * chunk, columns[e]);
                else load_matrices<2, true>(cell + 16 * chunk, columns[e]);
            }
#pragma unroll
            for (int e = 0; e < WARP_GROUPS * PAIRS; ++e) {
                const int group = e / PAIRS, pair = e % PAIRS;
                unsigned terms[4];
                load_matrices<4, true>(terms_at + term_bytes[pair] + 16 * GROUP_CHUNKS * group, terms);
#pragma unroll
                for (int tile = 0; tile < WARP_TILES; ++tile)
                    multiply_add(T{}, sums[group][pair][tile], terms, columns[group * WARP_TILES + tile]);
            }
        }
    }

    // Adds the warp's sums to a table of the block's rows of dw, which the first team begins.
    INLINE void tabulate(const Sums& sums) const {
        const int element = share.lane / 4;
#pragma unroll
        for (int own = 0; own < 2 * PAIRS; ++own) {
            const int index = term_index(own / 2, own % 2);
            const Term term = Phase{0}.term(index);
            if (index >= TERMS || !term.has(element)) continue;
#pragma unroll
            for (int e = 0; e < 2 * WARP_GROUPS * WARP_TILES; ++e) {
                const int group = e / 2 / WARP_TILES, tile = e / 2 % WARP_TILES;
                const int column = share.own_column + 8 * tile + share.lane % 4 * 2 + e % 2;
                const unsigned x = GRID_IN_X ? column : term.channel(element),
                               y = GRID_IN_X ? term.channel(element) : column;
                if (!share.has(group, column) || (JOINED > 1 && x / X_WIDTH != y / Y_WIDTH)) continue;
                const int row = (share.own_group + group) * (JOINED * Y_WIDTH) + y;
                const int place =
                    place_in_row<TAPS, ROW_LENGTH>(JOINED > 1 ? x % X_WIDTH : x, term.tap_number(element));
                float& total = shared_at<float>(0)[row * TABLE_PITCH + place];
                total = (share.team ? total : 0) + sums[group][own / 2][tile][own % 2 * 2 + e % 2];
            }
        }
    }

    // What an item adds to one element of dw, straight from the tensors.
    INLINE float share_of_gradient(unsigned element, int index) const {
        const unsigned y_channel = element / ROW_LENGTH, place = element % ROW_LENGTH;
        const int x_channel = y_channel / Y_WIDTH * X_WIDTH + (W_CHANNELS_LAST ? place % X_WIDTH : place / TAPS);
        const unsigned tap = W_CHANNELS_LAST ? place / X_WIDTH : place % TAPS, line = tap / Columns::TAPS;
        const Point shift = {Depths::shift(line / Rows::TAPS), Rows::shift(line % Rows::TAPS),
                             Columns::shift(tap % Columns::TAPS)};
        const Item item = args.cut.item(index);
        const Region box = given.region_of(item);
        const auto linked = [&](int axis, int step, int by) INLINED {
            return linked_positions(box.along[axis], {0, window.tensor.size(axis)}, step, by);
        };
        const auto term = [&](int depth, int row, int column) INLINED {
            const Point own = {depth, row, column};
            const Point other = {depth * Depths::STEP + shift.depth, row * Rows::STEP + shift.row,
                                 column * Columns::STEP + shift.column};
            return widen(*given.tensor.pixel_in_tensor(args.given, item.n, GRID_IN_X ? x_channel : y_channel, own)) *
                   widen(*window.tensor.pixel_in_tensor(args.window, item.n, GRID_IN_X ? y_channel : x_channel, other));
        };
        return sum_of_terms<float>(linked(given.tensor.DEPTH_OR_BATCH, Depths::STEP, shift.depth),
                                   linked(ROW, Rows::STEP, shift.row),
                                   linked(COLUMN, Columns::STEP, shift.column), term);
    }

    INLINE void write_partials() const {
        const Range rows = GRID_IN_X ? share.window_channels : share.grid_channels;
        const Offset all_rows = args.cut.groups * (JOINED * Y_WIDTH);
        float* const first = args.partials + (share.partition * all_rows + rows.begin) * ROW_LENGTH;
        constexpr int VECTOR = ROW_LENGTH % 4 ? 1 : 4;
        using Vector = Pack<float, VECTOR>;
        bool has_nan = false;
#pragma unroll 4
        for (unsigned e = VECTOR * threadIdx.x; e < unsigned(rows.count * ROW_LENGTH); e += VECTOR * THREADS) {
            const Vector sums = *shared_at<Vector>(4 * (e + e / ROW_LENGTH * (TABLE_PITCH - ROW_LENGTH)));
            *reinterpret_cast<Vector*>(first + e) = sums;
#pragma unroll
            for (int i = 0; i < VECTOR; ++i) has_nan |= is_nan(sums.words[i]);
        }
        recompute_nans(first, rows.count * ROW_LENGTH, has_nan, share.partition, args.cut.items, args.cut.partitions,
                       [&](int e, int index) INLINED { return share_of_gradient(rows.begin * ROW_LENGTH + e, index); });
    }
};

KERNEL(THREADS, RESIDENT_BLOCKS) grouped_filter(const Arguments args) {
    wait_for_previous_kernel();
    admit_next_kernel();  // the fold
    const Block block = {args};
    const Share& share = block.share;
    const int partitions = args.cut.partitions;
#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage) block.fetch(share.partition + stage * partitions, stage);

#pragma unroll 1
    for (int stage = 0; stage < (Given::GATHERS ? 1 : STAGES); ++stage)
        block.fill_up_given(Given::GATHERS ? args.given_cells_at : stage * args.stage_bytes + args.given_at);
    Sums sums = {};
    int term_bytes[PAIRS];
    block.locate_terms(term_bytes);
    constexpr bool GATHERS_BOTH = Window::GATHERS && Given::GATHERS;
    int stage = 0;
#pragma unroll 1
    for (int index = share.partition; index < args.cut.items; index += partitions) {
        const Item item = args.cut.item(index);
        const int window_at = stage * args.stage_bytes, given_at = window_at + args.given_at;
        wait_for_copies<STAGES - 1>();
        __syncthreads();
        if constexpr (Window::GATHERS) block.window.gather(item, window_at, args.window_cells_at);
        if constexpr (Given::GATHERS) block.given.gather(item, given_at, args.given_cells_at);
        if constexpr (Window::GATHERS || Given::GATHERS) __syncthreads();
        if constexpr (GATHERS_BOTH) block.fetch(index + STAGES * partitions, stage);
        if (share.is_active)
            block.compute(sums, term_bytes, Window::GATHERS ? args.window_cells_at : window_at,
                          Given::GATHERS ? args.given_cells_at : given_at);
        if constexpr (!GATHERS_BOTH) {
            __syncthreads();
            block.fetch(index + STAGES * partitions, stage);
        }
        stage = stage + 1 == STAGES ? 0 : stage + 1;
    }

#pragma unroll 1
    for (int team = 0; team < BLOCK_TEAMS; ++team) {
        __syncthreads();
        if (share.is_active && share.team == team) block.tabulate(sums);
    }
    __syncthreads();
    block.write_partials();
}
