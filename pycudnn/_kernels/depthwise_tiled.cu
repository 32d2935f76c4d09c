// The fast depthwise kernel: every pass, both layouts, one to three spatial axes.
//
// A block keeps BLOCK_GROUPS groups for its whole life, so weights are read once and the filter gradient
// stays in registers. It walks its partition of the *items*, each one box of one image, while the next
// STAGES - 1 are already on their way into shared memory. Its threads share out the tiles of a box.
//
//   pass             TILE_IN_X  window  under the tile   WRITES  REDUCES
//   forward          no         x       y                yes     no
//   data gradient    yes        dy      dx               yes     no
//   filter gradient  no         x       dy               no      yes
//   fused backward   yes        dy      x and dx         yes     yes
//
// _families/depthwise/tiling.py defines the macros and lays out shared memory.
#include <box.cuh>
#include <epilogue.cuh>

using Sum = SumOf<T>;
using Depths = Axis<TILE_IN_X, DEPTH_AXIS>;
using Rows = Axis<TILE_IN_X, ROW_AXIS>;
using Columns = Axis<TILE_IN_X, COLUMN_AXIS>;

// A group has one channel in one tensor and MULTIPLIER in the other. A thread has LANE_GROUPS groups.
constexpr int MULTIPLIER = TILE_PER_GROUP * WINDOW_PER_GROUP;
constexpr int FILTERS = LANE_GROUPS * MULTIPLIER;
constexpr int TILE_CHANNELS = LANE_GROUPS * TILE_PER_GROUP, WINDOW_CHANNELS = LANE_GROUPS * WINDOW_PER_GROUP;
constexpr int LANES = BLOCK_GROUPS / LANE_GROUPS, GROUP_BLOCKS = ceil_div(GROUPS, BLOCK_GROUPS);

constexpr int SLABS = Depths::SLABS * Rows::SLABS, SLAB_TAPS = Rows::TAPS * Columns::TAPS, TAPS = SLABS * SLAB_TAPS;
constexpr int TILES = Depths::TILES * Rows::TILES * Columns::TILES;

// An output loops over the slabs; a filter gradient gives each slab threads of its own.
constexpr int SLAB_THREADS = REDUCES ? SLABS : 1;
constexpr int THREADS = LANES * SLOTS * SLAB_THREADS;

constexpr bool ADDS_BIAS = BIAS && !REDUCES, SUMS_BIAS = BIAS && REDUCES;
// In channels-last the lanes of a warp write side by side. Else the output is gathered in shared memory first.
constexpr bool STAGES_OUTPUT = WRITES && !CHANNELS_LAST;

static_assert(TILE_PER_GROUP == 1 || WINDOW_PER_GROUP == 1, "not a depthwise convolution");
static_assert(GROUPS % LANE_GROUPS == 0 && BLOCK_GROUPS % LANE_GROUPS == 0, "a thread has whole groups");
static_assert(!(WRITES && REDUCES) || SLABS == 1, "the fused pass needs the whole filter in registers");

using WindowBox = Box<T, CHANNELS_LAST, THREADS, WINDOW_BOX>;
using TileBox = Box<T, CHANNELS_LAST, THREADS, TILE_BOX>;

#include <tile.cuh>

struct Arguments : Residual<T> {
    const T* window;
    const T* given;
    const T* weights;
    const BIAS_T* bias;
    T* output;
    Sum* partials;  // [partitions][dw, then db]
    double alpha, beta;
    int batch, partitions, tile_width, window_width;
};

struct Item {
    int n, depth, row, column;  // where the box begins
    Region tiles, windows;
};

struct Block {
    const Arguments& args;
    const int first_group = blockIdx.x % GROUP_BLOCKS * BLOCK_GROUPS;
    const int groups = GROUPS % BLOCK_GROUPS ? smaller(BLOCK_GROUPS, GROUPS - first_group) : BLOCK_GROUPS;
    const int partition = blockIdx.x / GROUP_BLOCKS;
    const WindowBox window_box = {args.batch, args.window_width};
    const TileBox tile_box = {args.batch, args.tile_width};

    // Neighbouring threads take what is neighbouring in memory: channels, or else tiles.
    const unsigned lane = CHANNELS_LAST ? threadIdx.x % LANES : threadIdx.x / (SLOTS * SLAB_THREADS);
    const unsigned slot = (CHANNELS_LAST ? threadIdx.x / LANES : threadIdx.x) % SLOTS;
    const unsigned own_slab = threadIdx.x / (CHANNELS_LAST ? LANES * SLOTS : SLOTS) % SLAB_THREADS;
    const int group = first_group + lane * LANE_GROUPS;
    const bool active = GROUPS % BLOCK_GROUPS == 0 || group < GROUPS;

    static constexpr unsigned DEPTH_BOXES = ceil_div(Depths::TILE_SIZE, Depths::BOX);
    static constexpr unsigned ROW_BOXES = ceil_div(Rows::TILE_SIZE, Rows::BOX);
    const unsigned column_boxes = unsigned(tile_box.size(COLUMN) + Columns::BOX - 1) / Columns::BOX;
    const unsigned items = args.batch * DEPTH_BOXES * ROW_BOXES * column_boxes;

    static INLINE T* shared_at(int bytes) { return reinterpret_cast<T*>(shared_memory() + bytes); }
    static INLINE T* window_buffer(int stage) { return shared_at(stage * STAGE_BYTES); }
    static INLINE T* given_buffer(int stage) { return shared_at(stage * STAGE_BYTES + GIVEN_AT); }
    INLINE const T* own_weights() const { return args.weights + Offset(first_group) * MULTIPLIER * TAPS; }
    INLINE T* shared_weights() const { return shared_at(WEIGHTS_AT) + lead_of(own_weights()); }

    INLINE Item locate(unsigned index) const {
        Item item;
        item.column = index % column_boxes * Columns::BOX;
        index /= column_boxes;
        item.row = index % ROW_BOXES * Rows::BOX;
        item.depth = index / ROW_BOXES % DEPTH_BOXES * Depths::BOX;
        item.n = index / ROW_BOXES / DEPTH_BOXES;
        item.tiles = TileBox::fitted({{{first_group * TILE_PER_GROUP, groups * TILE_PER_GROUP},
                                       Depths::tile_range(item.depth, Depths::TILE_SIZE),
                                       Rows::tile_range(item.row, Rows::TILE_SIZE),
                                       Columns::tile_range(item.column, tile_box.size(COLUMN))}});
        item.windows = WindowBox::fitted({{{first_group * WINDOW_PER_GROUP, groups * WINDOW_PER_GROUP},
                                           Depths::window_range(item.depth, Depths::WINDOW_SIZE),
                                           Rows::window_range(item.row, Rows::WINDOW_SIZE),
                                           Columns::window_range(item.column, window_box.size(COLUMN))}});
        return item;
    }

    // Commits a group of copies even past the last item, so that groups can be counted.
    INLINE void fetch(unsigned index, int stage) const {
        if (index < items) {
            const Item item = locate(index);
            window_box.fetch(window_buffer(stage), args.window, item.n, item.windows);
            if (REDUCES) tile_box.fetch(given_buffer(stage), args.given, item.n, item.tiles);
        }
        commit_copies();
    }

    INLINE void fetch_weights() const {
        const int length = groups * MULTIPLIER * TAPS;
        const T* const end = args.weights + Offset(GROUPS) * MULTIPLIER * TAPS;
#pragma unroll 1
        for (int at = threadIdx.x * CHUNK<T> - lead_of(own_weights()); at < length; at += THREADS * CHUNK<T>)
            fetch_chunk(shared_weights(), own_weights(), at, length, args.weights, end);
        commit_copies();
    }

    INLINE void load_slab(Slab& slab, int index, Sum scale) const {
        const T* const first = shared_weights() + lane * FILTERS * TAPS + index * SLAB_TAPS;
#pragma unroll
        for (int e = 0; e < FILTERS * SLAB_TAPS; ++e) {
            const int f = e / SLAB_TAPS, tap = e % SLAB_TAPS;
            slab[tap / Columns::TAPS][tap % Columns::TAPS][f] = scale * widen(first[f * TAPS + tap]);
        }
    }

    template <class AnyBox>
    INLINE SharedView view(const AnyBox& box, T* buffer, const T* tensor, int n, const Region& region, int c, int d,
                           int h, int w) const {
        T* const first = box.in_shared(box.corner_in(buffer, tensor, n, region), region, c, d, h, w);
        return {first, box.pitch(CHANNEL), box.pitch(ROW), box.pitch(COLUMN)};
    }

    INLINE void compute(Carried& carried, const Item& item, int stage, unsigned t) const {
        const int d = item.depth + t / (Columns::TILES * Rows::TILES);
        const int h = item.row + Rows::tile_start(t / Columns::TILES % Rows::TILES);
        const int w = item.column + Columns::tile_start(t % Columns::TILES);
        if (d >= Depths::TILE_SIZE || h >= Rows::TILE_SIZE || w >= tile_box.size(COLUMN)) return;

        const int c = group * TILE_PER_GROUP;
        Tile tile = {
            h, w, tile_box.size(COLUMN), window_box.size(COLUMN),
            SLABS == 1 ? 1 : Sum(args.alpha), Sum(args.beta),
            view(tile_box, given_buffer(stage), args.given, item.n, item.tiles, c, d, h, w),
            view(tile_box, shared_at(OUTPUT_AT), args.output, item.n, item.tiles, c, d, h, w),
            {tile_box.in_tensor(args.output, item.n, c, d, h, w),
             tile_box.stride(CHANNEL), tile_box.stride(ROW), tile_box.stride(COLUMN)},
        };
        const T* const residual = RESIDUAL ? tile_box.in_tensor(args.residual(), item.n, c, d, h, w) : nullptr;
        tile.begin(carried);
#pragma unroll 1
        for (unsigned step = 0; step < SLABS / SLAB_THREADS; ++step) {
            const unsigned slab = REDUCES ? own_slab : step;
            const int wd = Depths::window_start(d, slab / Rows::SLABS);
            const int wh = Rows::window_start(h, slab % Rows::SLABS), ww = Columns::window_start(w, 0);
            const bool present = Depths::window_has(wd, 0, Depths::WINDOW_SIZE);
            if (SLABS > 1) {
                if (!present || (Rows::WINDOW == 1 && !Rows::window_has(wh, 0, Rows::WINDOW_SIZE))) continue;
                if (WRITES) load_slab(carried.weights, slab, 1);
            }
            const SharedView window = view(window_box, window_buffer(stage), args.window, item.n, item.windows,
                                           group * WINDOW_PER_GROUP, wd, wh, ww);
            tile.sweep(carried, window, wh, ww, present, residual);
        }
        if (WRITES && SLABS > 1) {
#pragma unroll
            for (int j = 0; j < Rows::TILE; ++j) tile.store_row(j, residual);
        }
    }

    // Adds up the slots' gradients, in a fixed order, into this partition's row of the partial sums.
    INLINE void reduce(const Carried& carried) const {
        constexpr int WEIGHTS = BLOCK_GROUPS * MULTIPLIER * TAPS, BIASES = SUMS_BIAS * BLOCK_GROUPS * WINDOW_PER_GROUP;
        constexpr int PITCH = (WEIGHTS + BIASES) | 1;  // odd, so that slots fall in different banks
        if (STAGES_OUTPUT) __syncthreads();  // The last output may still be on its way out of the same memory.
        Sum* const table = reinterpret_cast<Sum*>(shared_memory());
        Sum* const own = table + slot * PITCH;
#pragma unroll
        for (int e = 0; e < FILTERS * SLAB_TAPS; ++e) {
            const int f = e / SLAB_TAPS, tap = e % SLAB_TAPS;
            own[(lane * FILTERS + f) * TAPS + own_slab * SLAB_TAPS + tap] =
                carried.gradient[tap / Columns::TAPS][tap % Columns::TAPS][f];
        }
#pragma unroll
        for (int c = 0; c < SUMS_BIAS * WINDOW_CHANNELS; ++c)
            own[WEIGHTS + lane * WINDOW_CHANNELS + c] = carried.bias_gradient[c];
        __syncthreads();

        constexpr Offset ALL_WEIGHTS = Offset(GROUPS) * MULTIPLIER * TAPS;
        Sum* const row = args.partials + partition * (ALL_WEIGHTS + Offset(SUMS_BIAS) * GROUPS * WINDOW_PER_GROUP);
        for (int e = threadIdx.x; e < WEIGHTS + BIASES; e += THREADS) {
            Sum total = 0;
#pragma unroll 16
            for (int s = 0; s < SLOTS; ++s) total += table[s * PITCH + e];
            if (e < groups * MULTIPLIER * TAPS)
                row[Offset(first_group) * MULTIPLIER * TAPS + e] = total;
            else if (e >= WEIGHTS && e - WEIGHTS < groups * WINDOW_PER_GROUP)
                row[ALL_WEIGHTS + first_group * WINDOW_PER_GROUP + e - WEIGHTS] = total;
        }
    }
};

KERNEL(THREADS, RESIDENT_BLOCKS) depthwise_tiled(const Arguments args) {
    wait_for_previous_kernel();
    if (REDUCES) admit_next_kernel();  // the fold
    const Block block = {args};
    if (WRITES) block.fetch_weights();
#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage) block.fetch(block.partition + stage * args.partitions, stage);

    // Weights that stay in registers take alpha with them, which saves a product per output.
    Carried carried = {};
    if (ADDS_BIAS && block.active) {
#pragma unroll
        for (int c = 0; c < TILE_CHANNELS; ++c)
            carried.bias[c] = (SLABS == 1 ? Sum(args.alpha) : 1) * widen(args.bias[block.group * TILE_PER_GROUP + c]);
    }
    if (WRITES && SLABS == 1) {
        wait_for_copies<STAGES>();
        __syncthreads();
        block.load_slab(carried.weights, 0, Sum(args.alpha));
    }

    int stage = 0;
#pragma unroll 1
    for (unsigned index = block.partition; index < block.items; index += args.partitions) {
        const Item item = block.locate(index);
        wait_for_copies<STAGES - 1>();
        __syncthreads();
        if (block.active) {
#pragma unroll 1
            for (unsigned done = 0; done < TILES; done += SLOTS)
                if (TILES % SLOTS == 0 || done + block.slot < TILES)
                    block.compute(carried, item, stage, done + block.slot);
        }
        __syncthreads();
        block.fetch(index + STAGES * args.partitions, stage);
        if (STAGES_OUTPUT) block.tile_box.flush(Block::shared_at(OUTPUT_AT), args.output, item.n, item.tiles);
        stage = stage + 1 == STAGES ? 0 : stage + 1;
    }
    if (REDUCES) block.reduce(carried);
}
