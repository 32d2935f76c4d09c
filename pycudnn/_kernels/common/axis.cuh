// The index arithmetic of one spatial axis, resolved at compile time.
//
// A thread owns a *tile*: TILE positions of one tensor, which take their terms from a *window* of positions
// in the other. Normally the tile is in y and the window in x. With IN_X they change places, which makes the
// data gradient: TILE is then a multiple of the stride, so each tile position knows its own taps and no
// product with an inserted zero is ever formed.
//
// A block's *box* is TILES tiles long. A size or TILES of 0 is one that is known only at run time.
#pragma once
#include <numeric.cuh>

struct Range { int begin, count; };

// Those of the `positions` for which position * stride + shift lies among the `partners`.
constexpr Range linked_positions(Range positions, Range partners, int stride, int shift) {
    const int begin = larger(positions.begin, ceil_div(partners.begin - shift, stride));
    const int end = ceil_div(partners.begin + partners.count - shift, stride);
    return {begin, smaller(positions.begin + positions.count, end) - begin};
}

template <bool IN_X, int X_SIZE, int Y_SIZE, int ALL_TAPS, int STRIDE, int DILATION, int BEFORE,
          int TILE_, int TILES_, bool ROLLED>
struct Axis {
    static constexpr int TILE = TILE_, TILES = TILES_;
    static constexpr int TILE_SIZE = IN_X ? X_SIZE : Y_SIZE, WINDOW_SIZE = IN_X ? Y_SIZE : X_SIZE;

    // A rolled axis meets its taps one at a time, in a run-time loop over *slabs* of the filter.
    static constexpr int TAPS = ROLLED ? 1 : ALL_TAPS, SLABS = ROLLED ? ALL_TAPS : 1;

    // Under dilation, positions that far apart share their inputs. So tiles interleave, and both tile and
    // window positions are STEP apart: the dilated problem costs what a dense one does.
    static constexpr int STEP = STRIDE == 1 && TAPS > 1 ? DILATION : 1;

    static_assert(!ROLLED || TILE == 1, "a rolled axis has tiles of one position");
    static_assert(ROLLED || !IN_X || TILE % STRIDE == 0, "every tile must start at the same phase of the stride");
    static_assert(TILE == 1 || TILES % STEP == 0, "a box must hold whole sets of interleaved tiles");

    // A tap links position y of y to position x_under(y, tap) of x.
    static constexpr int x_under(int y, int tap) { return y * STRIDE + tap * DILATION - BEFORE; }

    // The positions of y that a tap links between a range of the tile's tensor and the whole of the window's.
    static constexpr Range linked_in_y(Range tiles, int window_size, int tap) {
        const Range window = {0, window_size};
        return linked_positions(IN_X ? window : tiles, IN_X ? tiles : window, STRIDE, x_under(0, tap));
    }

    // The lowest and highest window coordinate that a tile coordinate can reach.
    static constexpr int lowest(int at) {
        return IN_X ? ceil_div(at + BEFORE - (ALL_TAPS - 1) * DILATION, STRIDE) : at * STRIDE - BEFORE;
    }
    static constexpr int highest(int at) {
        return IN_X ? floor_div(at + BEFORE, STRIDE) : at * STRIDE - BEFORE + (ALL_TAPS - 1) * DILATION;
    }

    static constexpr int WINDOW = ROLLED ? 1 : larger((highest((TILE - 1) * STEP) - lowest(0)) / STEP + 1, 1);

    // The first and last window position that tile position j has anything to do with.
    static constexpr int first_needed(int j) { return position_of(lowest(j * STEP)); }
    static constexpr int last_needed(int j) { return position_of(highest(j * STEP)); }
    static constexpr int position_of(int at) { return clamp((at - lowest(0)) / STEP, 0, WINDOW - 1); }

    // The tile position that tap k links to window position r; negative if there is none.
    static constexpr int linked(int r, int k) {
        if (ROLLED) return 0;
        const int at = lowest(0) + r * STEP;
        const int scaled = IN_X ? at * STRIDE - BEFORE + k * DILATION : at + BEFORE - k * DILATION;
        const int unit = IN_X ? STEP : STEP * STRIDE;
        return r >= 0 && scaled >= 0 && scaled % unit == 0 && scaled / unit < TILE ? scaled / unit : -1;
    }

    // Where tile t of a box begins, relative to the box.
    static constexpr int tile_start(unsigned t) { return t / STEP * (STEP * TILE) + t % STEP; }

    // Where a tile's window begins; negative, too, if a slab falls between two strides.
    static constexpr int window_start(int tile, int slab) {
        if (!ROLLED) return lowest(0) + (IN_X ? int(unsigned(tile) / STRIDE) : tile * STRIDE);
        if (!IN_X) return tile * STRIDE - BEFORE + slab * DILATION;
        const int scaled = tile + BEFORE - slab * DILATION;
        return scaled % STRIDE == 0 ? scaled / STRIDE : -1;
    }

    // The slabs whose windows do not lie in the padding.
    static constexpr Range slabs_inside(int tile, int size) {
        if (SLABS == 1) return {0, 1};
        const int lowest = IN_X ? tile + BEFORE - (size - 1) * STRIDE : BEFORE - tile * STRIDE;
        const int highest = lowest + (size - 1) * (IN_X ? STRIDE : 1);
        const int begin = larger(ceil_div(lowest, DILATION), 0);
        return {begin, smaller(floor_div(highest, DILATION) + 1, SLABS) - begin};
    }

    // Where the last tile begins. Knowing it removes most bounds checks, and the taps that only meet padding.
    static constexpr int LAST_SET = (TILE_SIZE - 1) / (STEP * TILE) * (STEP * TILE);
    static constexpr int LAST_TILE = smaller(LAST_SET + STEP - 1, TILE_SIZE - 1);

    // Whether position j of the tile that begins at `tile`, itself inside, is inside its tensor.
    static constexpr bool tile_has(int tile, int j, int size) {
        return j == 0 || (TILE_SIZE && LAST_TILE + j * STEP < TILE_SIZE) ||
               (tile_may_have(j) && tile + j * STEP < size);
    }
    static constexpr bool tile_may_have(int j) { return !TILE_SIZE || j * STEP < TILE_SIZE; }

    static constexpr bool window_has(int window, int r, int size) {
        if (ROLLED || !TILE_SIZE) return unsigned(window + r * STEP) < unsigned(size);
        const bool always = lowest(0) + r * STEP >= 0 && window_start(LAST_TILE, 0) + r * STEP < WINDOW_SIZE;
        return always || (window_may_have(r) && unsigned(window + r * STEP) < unsigned(size));
    }
    static constexpr bool window_may_have(int r) {
        return ROLLED || !TILE_SIZE ||
               (window_start(LAST_TILE, 0) + r * STEP >= 0 && lowest(0) + r * STEP < WINDOW_SIZE);
    }

    // What the box of `tiles` tiles that begins at `box` covers of each tensor.
    static constexpr Range tile_range(int box, int tiles, int size) {
        return {box, TILE_SIZE && TILE_SIZE % (TILE * tiles) == 0 ? TILE * tiles : smaller(TILE * tiles, size - box)};
    }
    static constexpr Range window_range(int box, int tiles, int size) {
        const int begin = clamp(lowest(box), 0, size);
        return {begin, clamp(highest(box + TILE * tiles - 1) + 1, begin, size) - begin};
    }
};
