// What the grouped kernels share: which part of the work a block and a warp have.
//
// Each pass is a matrix product between a *grid* of positions in one tensor and, for each position, a *window* in
// the other. Normally the grid is in y. With GRID_IN_X it is in x, and a position stands for all the *phases* of one
// stride.
//
// A block keeps its channels for its whole life, and walks through its partition of the *items*, each one box of
// the grid. Below three spatial axes, the batch takes the place of the depth, so that a box can hold several images.
//
// Only the filter's geometry and the groups' widths are compiled in. _conv/families/grouped/tiling.py defines the macros,
// and boxes.py beside it passes the sizes with each launch.
#pragma once
#include <box.cuh>
#include <warp.cuh>

template <int TAPS_, int STRIDE, int DILATION, int BEFORE>
struct GridAxis {
    static constexpr int TAPS = TAPS_, STEP = GRID_IN_X ? 1 : STRIDE, PHASES = GRID_IN_X ? STRIDE : 1;
    static_assert(PHASES == 1 || DILATION == 1, "the taps of a phase must be a stride apart");

    // Position p takes a tap's term from p * STEP + shift(tap) in the window's tensor.
    static constexpr int shift(int tap) {
        return GRID_IN_X ? -floor_div(tap * DILATION - BEFORE, STRIDE) : tap * DILATION - BEFORE;
    }
    static constexpr int ORIGIN = smaller(shift(0), shift(TAPS - 1));
    static constexpr int offset(int tap) { return shift(tap) - ORIGIN; }

    static constexpr int first_tap(int phase) { return (phase + BEFORE) % PHASES; }
    static constexpr int taps_of(int phase) { return ceil_div(TAPS - first_tap(phase), PHASES); }
};
using Pointwise = GridAxis<1, 1, 1, 0>;
using Depths = GridAxis<DEPTH_AXIS>;
using Rows = GridAxis<ROW_AXIS>;
using Columns = GridAxis<COLUMN_AXIS>;

struct Point { int depth, row, column; };

// The extents of a box, whose points are numbered with the columns fastest.
struct Extents {
    Divisor columns, rows;
    int depths;

    INLINE Point point(unsigned number) const {
        const unsigned line = number / columns, depth = line / rows;
        return {int(depth), int(line - depth * rows), int(number - line * columns)};
    }
};

struct Item {
    int n;
    Point corner;
};

struct Cut {
    Extents box, boxes;
    Divisor boxes_per_image, channel_blocks;
    int positions;  // in a box
    int images, items, partitions, groups;

    INLINE Item item(unsigned index) const {
        const Point at = boxes.point(index % boxes_per_image);
        return {int(index / boxes_per_image),
                {at.depth * box.depths, int(at.row * box.rows), int(at.column * box.columns)}};
    }
};

// A group has WINDOW_WIDTH channels in the window's tensor and GRID_WIDTH in the grid's. JOINED of the layer's groups
// count as one here. The grid's channels are the product's columns, in tiles of 8.
constexpr int X_WIDTH = (GRID_IN_X ? GRID_WIDTH : WINDOW_WIDTH) / JOINED;
constexpr int Y_WIDTH = (GRID_IN_X ? WINDOW_WIDTH : GRID_WIDTH) / JOINED;
constexpr int BLOCK_COLUMNS = 8 * WARP_TILES * COLUMN_SLICES, COLUMN_BLOCKS = ceil_div(GRID_WIDTH, BLOCK_COLUMNS);
constexpr int BLOCK_GROUPS = WARP_GROUPS * GROUP_SLICES;
// Each of a block's teams has a warp for each slice of the product. The teams take turns at 16 positions.
constexpr int SLICES = GROUP_SLICES * COLUMN_SLICES * TERM_SLICES, THREADS = 32 * SLICES * BLOCK_TEAMS;

static_assert(COLUMN_BLOCKS == 1 || BLOCK_GROUPS == 1, "a block's channels lie side by side");

struct Share {
    const Cut& cut;
    const int partition = blockIdx.x / cut.channel_blocks;
    const int first_group = blockIdx.x % cut.channel_blocks / COLUMN_BLOCKS * BLOCK_GROUPS;
    const int first_column = blockIdx.x % cut.channel_blocks % COLUMN_BLOCKS * BLOCK_COLUMNS;
    const int groups = smaller(BLOCK_GROUPS, cut.groups - first_group);
    const Range window_channels = {first_group * WINDOW_WIDTH, groups * WINDOW_WIDTH};
    const Range grid_channels = {first_group * GRID_WIDTH + first_column,
                                 groups * smaller(BLOCK_COLUMNS, GRID_WIDTH - first_column)};

    // The warp's part, counted from the block's.
    const int lane = threadIdx.x % 32, team = threadIdx.x / 32 / SLICES;
    const int own_group = threadIdx.x / 32 % GROUP_SLICES * WARP_GROUPS;
    const int own_column = threadIdx.x / 32 / GROUP_SLICES % COLUMN_SLICES * (8 * WARP_TILES);
    const int term_slice = threadIdx.x / 32 / (GROUP_SLICES * COLUMN_SLICES) % TERM_SLICES;
    const bool is_active = own_group < groups;

    // Whether the warp's group has that column, counted from the block's first.
    INLINE bool has(int group, int column) const {
        const bool has_column = GRID_WIDTH % BLOCK_COLUMNS == 0 || first_column + column < GRID_WIDTH;
        return has_column && (WARP_GROUPS == 1 || own_group + group < groups);
    }
};

// Where a weight lies in its row of w, which is that of one channel of y.
template <int TAPS, int LENGTH>
constexpr int place_in_row(int x_channel, int tap) {
    return W_CHANNELS_LAST ? tap * (LENGTH / TAPS) + x_channel : x_channel * TAPS + tap;
}

template <class Element>
INLINE Element* shared_at(int bytes) { return reinterpret_cast<Element*>(shared_memory() + bytes); }
