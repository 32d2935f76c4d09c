// The product sums over *terms*, each one chunk of the cell of one tap. This numbers them.
#pragma once
#include <grouped_cells.cuh>

using Window = Cells<Depths, Rows, Columns, WINDOW_CELLS>;

constexpr int GROUP_CHUNKS = ceil_div(Window::FOLDED_TAPS * WINDOW_WIDTH, 8);

struct Term {
    Point tap;
    int chunk;

    // Whether an element of the chunk is more than filling; and then its channel in the group, and its tap.
    constexpr bool has(int element) const {
        return Window::FOLDED_TAPS * WINDOW_WIDTH % 8 == 0 || 8 * chunk + element < Window::FOLDED_TAPS * WINDOW_WIDTH;
    }
    constexpr int channel(int element) const {
        return Window::FOLDED_TAPS == 1 ? 8 * chunk + element : unsigned(8 * chunk + element) % WINDOW_WIDTH;
    }
    constexpr int tap_number(int element) const {
        const int column = Window::FOLDED_TAPS == 1 ? tap.column : unsigned(8 * chunk + element) / WINDOW_WIDTH;
        return (tap.depth * Rows::TAPS + tap.row) * Columns::TAPS + column;
    }
};

// The terms that make the outputs at one phase of the stride.
struct Phase {
    static constexpr int COUNT = Depths::PHASES * Rows::PHASES * Columns::PHASES;
    int number;

    constexpr Point point() const {
        return {number / Columns::PHASES / Rows::PHASES, number / Columns::PHASES % Rows::PHASES,
                number % Columns::PHASES};
    }
    constexpr int column_taps() const { return Window::FOLDED_TAPS > 1 ? 1 : Columns::taps_of(point().column); }
    constexpr int terms() const {
        return Depths::taps_of(point().depth) * Rows::taps_of(point().row) * column_taps() * GROUP_CHUNKS;
    }
    constexpr Term term(unsigned index) const {
        const Point at = point();
        const unsigned columns = column_taps(), rows = Rows::taps_of(at.row), tap = index / GROUP_CHUNKS;
        return {{Depths::first_tap(at.depth) + int(tap / columns / rows) * Depths::PHASES,
                 Rows::first_tap(at.row) + int(tap / columns % rows) * Rows::PHASES,
                 Columns::first_tap(at.column) + int(tap % columns) * Columns::PHASES},
                int(index % GROUP_CHUNKS)};
    }
};
