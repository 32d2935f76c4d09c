// The arithmetic of one thread on one tile, fully unrolled. Included by depthwise_tiled.cu, after its constants.
//
// The window streams past row by row and every value is loaded once. Each (window position, tap, tile
// position) that the axes link adds weight * window to the tile's output, tile * window to the filter
// gradient, or both. A tile row is loaded when it is first needed and stored when it is complete, so only
// as many rows as the filter is high are in registers at a time.
#pragma once

// One slab of the filters of a thread's groups: weights, or their gradient.
using Slab = Sum[Rows::TAPS][Columns::TAPS][FILTERS];
using TileValues = Sum[Rows::TILE][Columns::TILE][TILE_CHANNELS];

// Part of a tensor, from a thread's first channel and position on.
template <class Element, class Stride>
struct View {
    Element* first;
    Stride channel, row, column;

    INLINE Element* at(int c, int j, int i) const {
        return first + (c * channel + j * Rows::STEP * row + i * Columns::STEP * column);
    }
};
using SharedView = View<T, int>;
using GlobalView = View<T, TileBox::Stride>;
using ResidualView = View<const T, GivenBox::Stride>;

// Elements per access: neighbouring channels in channels-last, else SPREAD neighbouring columns.
constexpr int channels_per_access(int channels) {
    return CHANNELS_LAST ? smaller<int>(channels & -channels, ALIGNMENT / sizeof(T)) : 1;
}

template <int CHANNELS, int SPREAD, class AnyView>
INLINE void load_columns(const AnyView& view, int j, int i, bool present, Sum (*values)[CHANNELS]) {
    constexpr int RUN = channels_per_access(CHANNELS);
#pragma unroll
    for (int c = 0; c < CHANNELS; c += RUN) {
        Sum loaded[RUN * SPREAD];
        load<RUN * SPREAD>(view.at(c, j, i), loaded, present);
#pragma unroll
        for (int e = 0; e < RUN * SPREAD; ++e) values[e / RUN][c + e % RUN] = loaded[e];
    }
}

template <int CHANNELS, int SPREAD, class AnyView>
INLINE void store_columns(const AnyView& view, int j, int i, const Sum (*values)[CHANNELS]) {
    constexpr int RUN = channels_per_access(CHANNELS);
#pragma unroll
    for (int c = 0; c < CHANNELS; c += RUN) {
        Sum gathered[RUN * SPREAD];
#pragma unroll
        for (int e = 0; e < RUN * SPREAD; ++e) gathered[e] = values[e / RUN][c + e % RUN];
        store<RUN * SPREAD>(view.at(c, j, i), gathered);
    }
}

// What a thread keeps from one tile to the next. The compiler drops what a pass does not use.
struct Carried {
    Slab weights, gradient;
    Sum bias[TILE_CHANNELS], bias_gradient[WINDOW_CHANNELS];
};

struct Tile {
    int row, column;  // where the tile begins
    int tile_height, tile_width, window_height, window_width;  // of the two tensors
    Sum scale, beta;
    SharedView given;              // dy or x under the tile, if the pass REDUCES
    SharedView staged;             // where the output goes, unless it is channels-last
    GlobalView output;
    TileValues given_values, sums;

    INLINE bool has(int j, int i) const {
        return Rows::tile_has(row, j, tile_height) && Columns::tile_has(column, i, tile_width);
    }

    INLINE void begin(const Carried& carried) {
#pragma unroll
        for (int e = 0; e < Rows::TILE * Columns::TILE * TILE_CHANNELS; ++e) {
            const int c = e % TILE_CHANNELS, position = e / TILE_CHANNELS;
            sums[position / Columns::TILE][position % Columns::TILE][c] = ADDS_BIAS ? carried.bias[c] : 0;
        }
    }

    INLINE void load_row(int j) {
#pragma unroll
        for (int i = 0; i < Columns::TILE; i += TILE_SPREAD)
            load_columns<TILE_CHANNELS, TILE_SPREAD>(given, j, i, has(j, i), given_values[j] + i);
    }

    INLINE void store_row(int j, const ResidualView& residual) {
#pragma unroll
        for (int i = 0; i < Columns::TILE; i += TILE_SPREAD) {
            // A buffer for any width has room for whole tiles, and the flush leaves the excess behind.
            if (!(STAGES_OUTPUT && Columns::TILE_SIZE == 0 && Rows::TILE_SIZE == 1) && !has(j, i)) continue;
            Sum values[TILE_SPREAD][TILE_CHANNELS] = {}, added[TILE_SPREAD][TILE_CHANNELS] = {};
            if (RESIDUAL) load_columns<TILE_CHANNELS, TILE_SPREAD>(residual, j, i, has(j, i), added);
            if (ACCUMULATE) load_columns<TILE_CHANNELS, TILE_SPREAD>(output, j, i, beta != 0 && has(j, i), values);
#pragma unroll
            for (int e = 0; e < TILE_SPREAD * TILE_CHANNELS; ++e) {
                const int s = e / TILE_CHANNELS, c = e % TILE_CHANNELS;
                values[s][c] = output_value<ACCUMULATE>(scale * sums[j][i + s][c], added[s][c], beta, values[s][c]);
            }
            if (STAGES_OUTPUT) store_columns<TILE_CHANNELS, TILE_SPREAD>(staged, j, i, values);
            else store_columns<TILE_CHANNELS, TILE_SPREAD>(output, j, i, values);
        }
    }

    // Every term that window position (r, q) takes part in.
    INLINE void spread(Carried& carried, int r, int q, const Sum (&value)[WINDOW_CHANNELS]) {
#pragma unroll
        for (int kh = 0; kh < Rows::TAPS; ++kh) {
            const int j = Rows::linked(r, kh);
            if (j < 0 || !Rows::tile_may_have(j)) continue;
#pragma unroll
            for (int kw = 0; kw < Columns::TAPS; ++kw) {
                const int i = Columns::linked(q, kw);
                if (i < 0 || !Columns::tile_may_have(i)) continue;
#pragma unroll
                for (int f = 0; f < FILTERS; ++f) {
                    const int from = f / (FILTERS / WINDOW_CHANNELS), to = f / (FILTERS / TILE_CHANNELS);
                    if (WRITES) sums[j][i][to] += carried.weights[kh][kw][f] * value[from];
                    if (REDUCES) carried.gradient[kh][kw][f] += given_values[j][i][to] * value[from];
                }
                // The anchor tap links every element of dy to exactly one of x, so each is counted once.
                if (SUMS_BIAS && kh == ANCHOR_ROW && kw == ANCHOR_COLUMN) {
#pragma unroll
                    for (int c = 0; c < WINDOW_CHANNELS; ++c) carried.bias_gradient[c] += value[c];
                }
            }
        }
    }

    // One slab of the filter, over the window that begins at (window_row, window_column).
    INLINE void sweep(Carried& carried, const SharedView& window, int window_row, int window_column, bool present,
                      const ResidualView& residual) {
        // Columns that are loaded together start on a multiple of their number, which may be before the window.
        constexpr int FIRST_COLUMN = -(Columns::lowest(0) & (WINDOW_SPREAD - 1));
#pragma unroll
        for (int r = 0; r < Rows::WINDOW; ++r) {
#pragma unroll
            for (int j = 0; j < Rows::TILE; ++j)
                if (REDUCES && Rows::first_needed(j) == r) load_row(j);

            if (present && Rows::window_has(window_row, r, window_height)) {
#pragma unroll
                for (int q = FIRST_COLUMN; q < Columns::WINDOW; q += WINDOW_SPREAD) {
                    if (!Columns::window_may_have(q)) continue;
                    Sum values[WINDOW_SPREAD][WINDOW_CHANNELS];
                    const bool inside = Columns::window_has(window_column, q, window_width);
                    load_columns<WINDOW_CHANNELS, WINDOW_SPREAD>(window, r, q, inside, values);
#pragma unroll
                    for (int s = 0; s < WINDOW_SPREAD; ++s) spread(carried, r, q + s, values[s]);
                }
            }

#pragma unroll
            for (int j = 0; j < Rows::TILE; ++j)
                if (WRITES && SLABS == 1 && Rows::last_needed(j) == r) store_row(j, residual);
        }
    }
};
