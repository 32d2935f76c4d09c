// Brings a warp's slice of the weights into its registers, by way of shared memory.
#pragma once
#include <grouped_terms.cuh>

constexpr bool WRITES_LINES = LINES > 1;
constexpr int CHANNELS_PER_LINE = GRID_WIDTH / LINES;
constexpr int LINE_TAPS = Depths::TAPS * Rows::TAPS * Columns::TAPS, TAPS = LINES * LINE_TAPS;
constexpr int ROW_LENGTH = (GRID_IN_X ? X_WIDTH / LINES : X_WIDTH) * TAPS;

constexpr int most_terms() {
    int most = 1;
    for (int number = 0; number < Phase::COUNT; ++number) most = larger(most, Phase{number}.terms());
    return most;
}
constexpr int MOST_TERMS = most_terms();

using WeightSlice = unsigned[Phase::COUNT][MOST_TERMS][WARP_GROUPS][WARP_TILES];

// The block's rows of w. Those of joined groups have zeros between them.
struct Weights {
    const Share& share;
    const T* const weights;
    const int staged_at;

    INLINE Range rows() const {
        return GRID_IN_X ? share.window_channels : WRITES_LINES ? Range{0, CHANNELS_PER_LINE} : share.grid_channels;
    }
    INLINE const T* in_tensor() const { return weights + rows().begin * ROW_LENGTH; }
    INLINE T* in_shared() const { return shared_at<T>(staged_at) + lead_of(in_tensor()); }

    INLINE void fetch() const {
        const T* const end = weights + share.cut.groups * (GRID_IN_X ? WINDOW_WIDTH : CHANNELS_PER_LINE) * ROW_LENGTH;
        constexpr bool HAS_WHOLE_CHUNKS = ALIGNED_WEIGHTS && ROW_LENGTH % 8 == 0;
        constexpr unsigned ROW_CHUNKS = ceil_div(ROW_LENGTH + (HAS_WHOLE_CHUNKS ? 0 : 7), 8);
#pragma unroll 2
        for (unsigned number = threadIdx.x; number < rows().count * ROW_CHUNKS; number += THREADS) {
            const int row = number / ROW_CHUNKS;
            const T* const run = in_tensor() + row * ROW_LENGTH;
            T* const shared = in_shared() + row * WEIGHT_PITCH;
            const int at = number % ROW_CHUNKS * 8 - (HAS_WHOLE_CHUNKS ? 0 : lead_of(run));
            if (HAS_WHOLE_CHUNKS) start_copy(shared + at, run + at);
            else if (at < ROW_LENGTH) fetch_chunk(shared, run, at, ROW_LENGTH, weights, end);
        }
        commit_copies();
    }

    INLINE unsigned weight(int group, int column, Term term, int element) const {
        const int line = WRITES_LINES ? unsigned(column) / CHANNELS_PER_LINE : 0;
        const int in_grid = column - line * CHANNELS_PER_LINE, in_window = term.channel(element);
        const int x = GRID_IN_X ? share.first_column + in_grid : in_window, y = GRID_IN_X ? in_window : in_grid;
        const bool is_in_group = JOINED == 1 || unsigned(x) / X_WIDTH == unsigned(y) / Y_WIDTH;
        if (!share.has(group, column) || !term.has(element) || !is_in_group) return 0;
        const int row = (share.own_group + group) * (JOINED * Y_WIDTH) + y,
                  tap = line * LINE_TAPS + term.tap_number(element);
        const int channel = JOINED == 1 ? x : unsigned(x) % X_WIDTH;
        return in_shared()[row * WEIGHT_PITCH + place_in_row<TAPS, ROW_LENGTH>(channel, tap)].bits;
    }

    INLINE void load(WeightSlice& slice) const {
        const int element = share.lane % 4 * 2;
#pragma unroll
        for (int number = 0; number < Phase::COUNT; ++number) {
#pragma unroll
            for (int e = 0; e < MOST_TERMS * WARP_GROUPS * WARP_TILES; ++e) {
                const int index = e / (WARP_GROUPS * WARP_TILES), group = e / WARP_TILES % WARP_GROUPS,
                          tile = e % WARP_TILES;
                if (index >= Phase{number}.terms()) continue;
                const Term term = Phase{number}.term(index);
                const int column = share.own_column + 8 * tile + share.lane / 4;
                slice[number][index][group][tile] =
                    low_halves(weight(group, column, term, element), weight(group, column, term, element + 1));
            }
        }
    }
};
