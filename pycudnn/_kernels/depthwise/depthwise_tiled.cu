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
// _conv/families/depthwise/tiling.py defines the macros and lays out shared memory. With ANY_SIZE, only the filter's
// geometry and a thread's tile are compiled in, and any_size.py passes the rest with each launch. With SLICES,
// one input or both have gaps, and slices.py describes them.
#include <box.cuh>
#include <epilogue.cuh>
#include <recompute.cuh>

using Sum = SumOf<T>;
using Depths = Axis<TILE_IN_X, DEPTH_AXIS>;
using Rows = Axis<TILE_IN_X, ROW_AXIS>;
using Columns = Axis<TILE_IN_X, COLUMN_AXIS>;

// A group has one channel in one tensor and MULTIPLIER in the other. A thread has LANE_GROUPS groups.
constexpr int MULTIPLIER = TILE_PER_GROUP * WINDOW_PER_GROUP;
constexpr int FILTERS = LANE_GROUPS * MULTIPLIER;
constexpr int TILE_CHANNELS = LANE_GROUPS * TILE_PER_GROUP, WINDOW_CHANNELS = LANE_GROUPS * WINDOW_PER_GROUP;

constexpr int SLABS = Depths::SLABS * Rows::SLABS, SLAB_TAPS = Rows::TAPS * Columns::TAPS, TAPS = SLABS * SLAB_TAPS;

// An output loops over the slabs; a filter gradient gives each slab threads of its own.
constexpr int SLAB_THREADS = REDUCES ? SLABS : 1;

constexpr bool ADDS_BIAS = BIAS && !REDUCES, SUMS_BIAS = BIAS && REDUCES;
// In channels-last the lanes of a warp write side by side. Else the output is gathered in shared memory first.
constexpr bool STAGES_OUTPUT = WRITES && !CHANNELS_LAST;

static_assert(TILE_PER_GROUP == 1 || WINDOW_PER_GROUP == 1, "not a depthwise convolution");
static_assert(!(WRITES && REDUCES) || SLABS == 1, "the fused pass needs the whole filter in registers");

using WindowBox = Box<T, CHANNELS_LAST, THREADS, WINDOW_BOX>;
// Both lie under the tiles: the output, and the input that the pass is given there, which may be the residual.
using TileBox = Box<T, CHANNELS_LAST, THREADS, TILE_BOX>;
using GivenBox = Box<T, CHANNELS_LAST, THREADS, GIVEN_BOX>;

#include <tile.cuh>

// How the work is cut up. The code below reads both forms alike. Tiles are counted in a box, boxes in an image.
#if ANY_SIZE
struct Cut {
    Divisor column_boxes, row_boxes, depth_boxes, column_tiles, row_tiles, group_blocks, lanes, slots;
    int depth_tiles, groups, block_groups, stage_bytes, given_at, output_at, weights_at;
    BoxLayout layouts[2];

    INLINE const BoxLayout* layout(bool of_tiles) const { return layouts + of_tiles; }
    INLINE Divisor boxes_across(int) const { return column_boxes; }
    static INLINE int threads() { return blockDim.x; }
    static constexpr bool HAS_WHOLE_BLOCKS = false, HAS_WHOLE_ROUNDS = false;
};
#else
struct Cut {
    static constexpr unsigned column_tiles = Columns::TILES, row_tiles = Rows::TILES, slots = SLOTS;
    static constexpr unsigned row_boxes = ceil_div(Rows::TILE_SIZE, Rows::TILE * Rows::TILES);
    static constexpr unsigned depth_boxes = ceil_div(Depths::TILE_SIZE, Depths::TILES);
    static constexpr unsigned group_blocks = ceil_div(GROUPS, BLOCK_GROUPS), lanes = BLOCK_GROUPS / LANE_GROUPS;
    static constexpr int depth_tiles = Depths::TILES, groups = GROUPS, block_groups = BLOCK_GROUPS;
    static constexpr int stage_bytes = STAGE_BYTES, given_at = GIVEN_AT, output_at = OUTPUT_AT, weights_at = WEIGHTS_AT;

    static INLINE const BoxLayout* layout(bool) { return nullptr; }
    static INLINE unsigned boxes_across(int width) {
        return unsigned(width + Columns::TILE * Columns::TILES - 1) / (Columns::TILE * Columns::TILES);
    }
    static INLINE int threads() { return THREADS; }
    static constexpr bool HAS_WHOLE_BLOCKS = GROUPS % BLOCK_GROUPS == 0;
    static constexpr bool HAS_WHOLE_ROUNDS = depth_tiles * row_tiles * column_tiles % SLOTS == 0;

    static_assert(GROUPS % LANE_GROUPS == 0 && BLOCK_GROUPS % LANE_GROUPS == 0, "a thread has whole groups");
    static_assert(THREADS == lanes * SLOTS * SLAB_THREADS, "every thread has a lane, a slot and a slab");
};
#endif

struct Operands : Residual<T> {
    const T* window;
    const T* given;
    const T* weights;
    const BIAS_T* bias;
    T* output;
    Sum* partials;  // [partitions][dw, then db]
    double alpha, beta;
    int batch, partitions, tile_width, window_width;
};

struct Arguments : Operands, Cut {
#if SLICES
    Slice slices[2];
    INLINE const Slice* slice(bool of_given) const { return slices + of_given; }
#else
    static INLINE const Slice* slice(bool) { return nullptr; }
#endif
};

struct Item {
    int n, depth, row, column;  // where the box begins
    Region tiles, windows;
};

struct Block {
    const Arguments& args;
    const int first_group = blockIdx.x % args.group_blocks * args.block_groups;
    const int groups =
        Cut::HAS_WHOLE_BLOCKS ? args.block_groups : smaller<int>(args.block_groups, args.groups - first_group);
    const int partition = blockIdx.x / args.group_blocks;
    const WindowBox window_box = {args.batch, args.window_width, args.layout(false), args.slice(false)};
    const TileBox tile_box = {args.batch, args.tile_width, args.layout(true), nullptr};
    const GivenBox given_box = {args.batch, args.tile_width, args.layout(true), args.slice(true)};

    // Neighbouring threads take what is neighbouring in memory: channels, or else tiles.
    const unsigned lane = CHANNELS_LAST ? threadIdx.x % args.lanes : threadIdx.x / args.slots / SLAB_THREADS;
    const unsigned slot = (CHANNELS_LAST ? threadIdx.x / args.lanes : threadIdx.x) % args.slots;
    const unsigned own_slab = (CHANNELS_LAST ? threadIdx.x / args.lanes : threadIdx.x) / args.slots % SLAB_THREADS;
    const int group = first_group + lane * LANE_GROUPS;
    const bool active = Cut::HAS_WHOLE_BLOCKS || group < args.groups;

    const unsigned items = args.batch * args.depth_boxes * args.row_boxes * args.boxes_across(tile_box.size(COLUMN));

    static INLINE T* shared_at(int bytes) { return reinterpret_cast<T*>(shared_memory() + bytes); }
    INLINE T* window_buffer(int stage) const { return shared_at(stage * args.stage_bytes); }
    INLINE T* given_buffer(int stage) const { return shared_at(stage * args.stage_bytes + args.given_at); }
    INLINE T* output_buffer() const { return shared_at(args.output_at); }
    INLINE const T* own_weights() const { return args.weights + Offset(first_group) * MULTIPLIER * TAPS; }
    INLINE T* shared_weights() const { return shared_at(args.weights_at) + lead_of(own_weights()); }

    INLINE Item locate(unsigned index) const {
        const auto column_boxes = args.boxes_across(tile_box.size(COLUMN));
        Item item;
        item.column = index % column_boxes * (Columns::TILE * args.column_tiles);
        index = index / column_boxes;
        item.row = Rows::TILE_SIZE == 1 ? 0 : index % args.row_boxes * (Rows::TILE * args.row_tiles);
        index = Rows::TILE_SIZE == 1 ? index : index / args.row_boxes;
        item.depth = Depths::TILE_SIZE == 1 ? 0 : index % args.depth_boxes * args.depth_tiles;
        item.n = Depths::TILE_SIZE == 1 ? index : index / args.depth_boxes;
        item.tiles = tile_box.fitted({{{first_group * TILE_PER_GROUP, groups * TILE_PER_GROUP},
                                       Depths::tile_range(item.depth, args.depth_tiles, tile_box.size(DEPTH)),
                                       Rows::tile_range(item.row, args.row_tiles, tile_box.size(ROW)),
                                       Columns::tile_range(item.column, args.column_tiles, tile_box.size(COLUMN))}});
        item.windows =
            window_box.fitted({{{first_group * WINDOW_PER_GROUP, groups * WINDOW_PER_GROUP},
                                Depths::window_range(item.depth, args.depth_tiles, window_box.size(DEPTH)),
                                Rows::window_range(item.row, args.row_tiles, window_box.size(ROW)),
                                Columns::window_range(item.column, args.column_tiles, window_box.size(COLUMN))}});
        return item;
    }

    // Commits a group of copies even past the last item, so that groups can be counted.
    INLINE void fetch(unsigned index, int stage) const {
        if (index < items) {
            const Item item = locate(index);
            window_box.fetch(window_buffer(stage), args.window, item.n, item.windows);
            if (REDUCES) given_box.fetch(given_buffer(stage), args.given, item.n, item.tiles);
        }
        commit_copies();
    }

    INLINE void fetch_weights() const {
        const int length = groups * MULTIPLIER * TAPS;
        const T* const end = args.weights + Offset(args.groups) * MULTIPLIER * TAPS;
#pragma unroll 1
        for (int at = threadIdx.x * CHUNK<T> - lead_of(own_weights()); at < length; at += Cut::threads() * CHUNK<T>)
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
        const unsigned line = t / args.column_tiles;
        const int d = item.depth + (Depths::TILES == 1 ? 0 : line / args.row_tiles);
        const int h = item.row + Rows::tile_start(Depths::TILES == 1 ? line : line % args.row_tiles);
        const int w = item.column + Columns::tile_start(t % args.column_tiles);
        if (d >= tile_box.size(DEPTH) || h >= tile_box.size(ROW) || w >= tile_box.size(COLUMN)) return;

        const int c = group * TILE_PER_GROUP;
        Tile tile = {
            h, w, tile_box.size(ROW), tile_box.size(COLUMN), window_box.size(ROW), window_box.size(COLUMN),
            SLABS == 1 ? 1 : Sum(args.alpha), Sum(args.beta),
            view(given_box, given_buffer(stage), args.given, item.n, item.tiles, c, d, h, w),
            view(tile_box, output_buffer(), args.output, item.n, item.tiles, c, d, h, w),
            {tile_box.in_tensor(args.output, item.n, c, d, h, w),
             tile_box.stride(CHANNEL), tile_box.stride(ROW), tile_box.stride(COLUMN)},
        };
        const T* const first_added = RESIDUAL ? given_box.in_tensor(args.residual(), item.n, c, d, h, w) : nullptr;
        // A packed residual lies as the output does.
        ResidualView residual = {first_added, tile.output.channel, tile.output.row, tile.output.column};
        if (GivenBox::IS_SLICE)
            residual = {first_added, given_box.stride(CHANNEL), given_box.stride(ROW), given_box.stride(COLUMN)};
        tile.begin(carried);
        const auto sweep = [&](int depth_slab, int row_slab) INLINED {
            const int wd = Depths::window_start(d, depth_slab);
            const int wh = Rows::window_start(h, row_slab), ww = Columns::window_start(w, 0);
            const bool present = Depths::window_has(wd, 0, window_box.size(DEPTH));
            if (SLABS > 1) {
                if (!present || (Rows::WINDOW == 1 && !Rows::window_has(wh, 0, window_box.size(ROW)))) return;
                if (WRITES) load_slab(carried.weights, depth_slab * Rows::SLABS + row_slab, 1);
            }
            const SharedView window = view(window_box, window_buffer(stage), args.window, item.n, item.windows,
                                           group * WINDOW_PER_GROUP, wd, wh, ww);
            tile.sweep(carried, window, wh, ww, present, residual);
        };
        if constexpr (SLABS == SLAB_THREADS) {
            sweep(own_slab / Rows::SLABS, own_slab % Rows::SLABS);
        } else {
            // Each thread begins at its own first slab. In step, a warp would wait for every slab that any row needs.
            const Range rows = Rows::slabs_inside(h, window_box.size(ROW));
#pragma unroll 1
            for (int depth_slab = 0; depth_slab < Depths::SLABS; ++depth_slab) {
#pragma unroll 1
                for (int row = 0; row < rows.count; ++row) sweep(depth_slab, rows.begin + row);
            }
#pragma unroll
            for (int j = 0; j < Rows::TILE; ++j) tile.store_row(j, residual);
        }
    }

    // What an item adds to one element of the block's filter gradient, straight from the tensors.
    INLINE Sum share_of_gradient(unsigned element, int index) const {
        constexpr int ROW_TAPS = Rows::SLABS * Rows::TAPS;
        const int filter = first_group * MULTIPLIER + element / TAPS, line = element % TAPS / Columns::TAPS;
        const int kd = line / ROW_TAPS, kh = line % ROW_TAPS, kw = element % Columns::TAPS;
        const Item item = locate(index);
        const auto term = [&](int d, int h, int w) INLINED {
            const int in_y[] = {d, h, w};
            const int in_x[] = {Depths::x_under(d, kd), Rows::x_under(h, kh), Columns::x_under(w, kw)};
            const auto read = [&](const auto& box, const T* tensor, int channel, const int* at) INLINED {
                return widen(*box.in_tensor(tensor, item.n, channel, at[0], at[1], at[2]));
            };
            return read(given_box, args.given, filter / WINDOW_PER_GROUP, TILE_IN_X ? in_x : in_y) *
                   read(window_box, args.window, filter / TILE_PER_GROUP, TILE_IN_X ? in_y : in_x);
        };
        return sum_of_terms<Sum>(Depths::linked_in_y(item.tiles.along[DEPTH], window_box.size(DEPTH), kd),
                                 Rows::linked_in_y(item.tiles.along[ROW], window_box.size(ROW), kh),
                                 Columns::linked_in_y(item.tiles.along[COLUMN], window_box.size(COLUMN), kw), term);
    }

    // Adds up the slots' gradients, in a fixed order, into this partition's row of the partial sums.
    INLINE void reduce(const Carried& carried) const {
        const int weights = args.block_groups * MULTIPLIER * TAPS;
        const int count = weights + SUMS_BIAS * args.block_groups * WINDOW_PER_GROUP;
        const int pitch = count | 1;  // odd, so that slots fall in different banks
        if (STAGES_OUTPUT) __syncthreads();  // The last output may still be on its way out of the same memory.
        Sum* const table = reinterpret_cast<Sum*>(shared_memory());
        Sum* const own = table + slot * pitch;
#pragma unroll
        for (int e = 0; e < FILTERS * SLAB_TAPS; ++e) {
            const int f = e / SLAB_TAPS, tap = e % SLAB_TAPS;
            own[(lane * FILTERS + f) * TAPS + own_slab * SLAB_TAPS + tap] =
                carried.gradient[tap / Columns::TAPS][tap % Columns::TAPS][f];
        }
#pragma unroll
        for (int c = 0; c < SUMS_BIAS * WINDOW_CHANNELS; ++c)
            own[weights + lane * WINDOW_CHANNELS + c] = carried.bias_gradient[c];
        __syncthreads();

        const Offset all_weights = Offset(args.groups) * MULTIPLIER * TAPS;
        Sum* const row = args.partials + partition * (all_weights + Offset(SUMS_BIAS) * args.groups * WINDOW_PER_GROUP);
        bool has_nan = false;
        for (int e = threadIdx.x; e < count; e += Cut::threads()) {
            Sum total = 0;
#pragma unroll 16
            for (int s = 0; s < int(args.slots); ++s) total += table[s * pitch + e];
            has_nan |= is_nan(total);
            if (e < groups * MULTIPLIER * TAPS)
                row[Offset(first_group) * MULTIPLIER * TAPS + e] = total;
            else if (e >= weights && e - weights < groups * WINDOW_PER_GROUP)
                row[all_weights + first_group * WINDOW_PER_GROUP + e - weights] = total;
        }
        recompute_nans(row + Offset(first_group) * MULTIPLIER * TAPS, groups * MULTIPLIER * TAPS, has_nan, partition,
                       items, args.partitions, [&](int e, int index) INLINED { return share_of_gradient(e, index); });
    }
};

KERNEL(THREADS, RESIDENT_BLOCKS) depthwise_tiled(const Arguments args) {
    wait_for_previous_kernel();
    if (REDUCES) admit_next_kernel();  // the fold
    const Block block = {args};
    if (WRITES) block.fetch_weights();
    // Asked for ahead of the boxes, or it would arrive behind all of them.
    BIAS_T bias[TILE_CHANNELS] = {};
#pragma unroll
    for (int c = 0; c < TILE_CHANNELS; ++c)
        if (ADDS_BIAS && block.active) bias[c] = args.bias[block.group * TILE_PER_GROUP + c];
#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage) block.fetch(block.partition + stage * args.partitions, stage);

    // Weights that stay in registers take alpha with them, which saves a product per output.
    Carried carried = {};
#pragma unroll
    for (int c = 0; c < ADDS_BIAS * TILE_CHANNELS; ++c)
        carried.bias[c] = (SLABS == 1 ? Sum(args.alpha) : 1) * widen(bias[c]);
    if (WRITES && SLABS == 1) {
        wait_for_copies<STAGES>();
        __syncthreads();
        block.load_slab(carried.weights, 0, Sum(args.alpha));
    }

    const unsigned tiles = args.depth_tiles * args.row_tiles * args.column_tiles;
    int stage = 0;
#pragma unroll 1
    for (unsigned index = block.partition; index < block.items; index += args.partitions) {
        const Item item = block.locate(index);
        wait_for_copies<STAGES - 1>();
        __syncthreads();
        if (block.active) {
#pragma unroll 1
            for (unsigned done = 0; done < tiles; done += args.slots)
                if (Cut::HAS_WHOLE_ROUNDS || done + block.slot < tiles)
                    block.compute(carried, item, stage, done + block.slot);
        }
        __syncthreads();
        block.fetch(index + STAGES * args.partitions, stage);
        if (STAGES_OUTPUT) block.tile_box.flush(block.output_buffer(), args.output, item.n, item.tiles);
        stage = stage + 1 == STAGES ? 0 : stage + 1;
    }
    if (REDUCES) block.reduce(carried);
}
