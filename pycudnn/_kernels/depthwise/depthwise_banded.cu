// Large 16-bit depthwise filters on the tensor cores: 2-D or 3-D, unstrided and undilated.
//
// One filter row turns an input row into an output row through a banded (Toeplitz) matrix. Cut into 8x8 matrices,
// it is the same all along each *diagonal*, and a lane holds a diagonal in one word. The other side of the product is
// 16 rows at a time, one from each of 16 *strips* of STRIP rows, which may belong to different images. An input row is
// read once and meets every row of its strip that it contributes to.
//
// The band's zeros turn a NaN or an infinity into NaNs beyond the filter's reach. A warp that meets one computes its
// NaNs again, term by term.
//
// The filter gradient is the transpose: per filter row, the products of all input and output columns, summed over the
// rows (a Gram matrix). A tap's gradient is the sum along one of its diagonals.
//
// A block keeps BLOCK_CHANNELS channels for its whole life, shared out among its warps, and walks its partition of the
// *items*, each one box of the batch. While it computes one, the next is on its way into registers.
//
// A box has one depth, and a 3-D filter is FILTER_DEPTH 2-D *slabs*. Items follow one another in depth, and the last
// FILTER_DEPTH windows stay in a ring in shared memory, so each item fetches only one.
//
//   pass             FLIPPED  REDUCES  window  tile
//   forward          no       no       x       y
//   data gradient    yes      no       dy      dx
//   filter gradient  no       yes      x       dy
//
// _conv/families/depthwise/banding.py defines the macros and lays out shared memory.
#include <epilogue.cuh>
#include <planes.cuh>
#include <recompute.cuh>

using Window = Planes<WINDOW_PLANES, WINDOW_STRIDES>;
using Tile = Planes<TILE_PLANES, TILE_STRIDES>;
// What is read under the tile: dy, the residual or the old output.
using Given = Planes<TILE_PLANES, GIVEN_STRIDES>;

// The rows of all slabs.
constexpr int FILTER_LINES = FILTER_DEPTH * FILTER_ROWS, TAPS = FILTER_LINES * FILTER_COLUMNS;
constexpr int STRIPS = Tile::ROWS / STRIP, STEPS = STRIP + FILTER_ROWS - 1;
// Item i needs the windows of the items from i - PAD_DEPTH to i + LEAD. So the deeper tensor says how many there are.
constexpr int DEPTHS = larger(Window::DEPTH, Tile::DEPTH), LEAD = FILTER_DEPTH - 1 - PAD_DEPTH;
constexpr int CHANNEL_BLOCKS = ceil_div(CHANNELS, BLOCK_CHANNELS);
constexpr int WARP_CHANNELS = BLOCK_CHANNELS / WARPS;

// Window octet j + FIRST_DIAGONAL + d meets tile octet j on diagonal d. There, window column k and tile column n
// are linked by the tap 8 d + k - n + FIRST_TAP.
constexpr int FIRST_TAP = 8 * FIRST_DIAGONAL + PAD_COLUMNS - SHIFT;

static_assert(IMAGES * STRIPS <= 16 && STRIPS * STRIP == Tile::ROWS, "a box is at most 16 whole strips");
static_assert(!(ACCUMULATE && RESIDUAL), "the tile can bring in the old output or the residual, but not both");

struct Arguments : Residual<T> {
    const T* window;
    const T* given;
    const T* weights;
    const BIAS_T* bias;
    T* output;
    float* partials;  // [partitions][CHANNELS][TAPS]
    double alpha, beta;
    int batch, partitions;
};

struct Item {
    unsigned index;
    int batch;
    Corner tile, window;

    INLINE Item(unsigned index, int channel, int batch) : index(index), batch(batch) {
        const int depth = index % DEPTHS, column = index / DEPTHS % COLUMN_BOXES * (8 * Tile::OCTETS);
        const int row = index / (DEPTHS * COLUMN_BOXES) % ROW_BOXES * Tile::ROWS;
        const int image = index / (DEPTHS * COLUMN_BOXES * ROW_BOXES) * IMAGES;
        tile = {image, channel, depth, row, column};
        window = {image, channel, depth, clamp(row - PAD_ROWS, 0, Window::HEIGHT - Window::ROWS), column - SHIFT};
    }

    INLINE Item ahead(int count) const { return {index + count, tile.channel, batch}; }

    // Where its window lies in the ring.
    INLINE int in_ring() const { return index % FILTER_DEPTH * WINDOW_BYTES; }
};

// The items of a partition. Without a ring they interleave, so that blocks read their neighbours' halos at one time.
struct Partition {
    int first, end, step;

    INLINE Partition(int index, int partitions, int items) : first(index), end(items), step(partitions) {
        if (FILTER_DEPTH == 1) return;
        const int share = items / partitions, spare = items % partitions;
        first = index * share + smaller(index, spare), end = first + share + (index < spare), step = 1;
    }
};

INLINE int lane() { return threadIdx.x % WARP; }

// The compiler would keep the address of every step's rows from item to item. With many steps, that spills.
INLINE int lane_for_rows() { return STEPS > 14 ? opaque(lane()) % unsigned(WARP) : lane(); }

template <int VALUE_> struct Constant { static constexpr int VALUE = VALUE_; };

// Calls `body` with 0, BY, 2 BY and so on below END. `#pragma unroll` gives up on loops this large.
template <int END, int BY, int AT = 0, class Body>
INLINE void unrolled(Body body) {
    body(Constant<AT>{});
    if constexpr (AT + BY < END) unrolled<END, BY, AT + BY>(body);
}

// At step s, strip t reads the row t * STRIP + s - PAD_ROWS. Some steps meet nothing but padding.
constexpr bool meets_window(int step) {
    return step + (ROW_BOXES * STRIPS - 1) * STRIP >= PAD_ROWS && step < PAD_ROWS + Window::HEIGHT;
}

// Whether that step contributes to that row of a strip.
constexpr bool contributes(int step, int row) { return meets_window(step) && step >= row && step < row + FILTER_ROWS; }

// The tile octet that a window octet meets on a diagonal, or -1.
constexpr int tile_octet(int window_octet, int diagonal) {
    const int octet = window_octet - FIRST_DIAGONAL - diagonal;
    return octet >= 0 && octet < Tile::OCTETS ? octet : -1;
}

INLINE unsigned char* window_row(const Item& item, int channel, int slab, int strip, int step) {
    const int image = strip / STRIPS, row = strip % STRIPS * STRIP + step + item.tile.row - PAD_ROWS - item.window.row;
    const bool in_depth = unsigned(item.tile.depth + slab - PAD_DEPTH) < unsigned(Window::DEPTH);
    const bool present = in_depth && image < IMAGES && unsigned(row) < unsigned(Window::ROWS);
    return Window::row_address(channel, image * Window::ROWS + row, present, item.ahead(slab - PAD_DEPTH).in_ring());
}

// A channel's filter in shared memory. Word i of a row has its taps i + FIRST_TAP - 7 and the next, or zeros, so a
// lane's share of any diagonal is one word.
struct Bands {
    static constexpr int ROW_WORDS = 8 * DIAGONALS + 6, WORDS = FILTER_LINES * ROW_WORDS;

    unsigned *words, *own_words;

    INLINE Bands(int channel)
        : words(reinterpret_cast<unsigned*>(shared_memory() + BANDS_AT) + channel * WORDS),
          own_words(words + opaque(lane() % 4 * 2 - lane() / 4 + 7)) {}

    INLINE void fill(const T* filter) const {
        constexpr int ALONG = FLIPPED ? -1 : 1;
#pragma unroll
        for (int first = 0; first < ROW_WORDS; first += WARP) {
            const int word = first + lane(), tap = word + FIRST_TAP - 7;
            const T* taps = filter + (FLIPPED ? TAPS - 1 - tap : tap);
            unsigned pairs[FILTER_LINES];
#pragma unroll
            for (int row = 0; row < FILTER_LINES; ++row) {
                const auto bits = [&](int next) {
                    const bool exists = unsigned(tap + next) < FILTER_COLUMNS;
                    return exists ? taps[ALONG * (row * FILTER_COLUMNS + next)].bits : 0u;
                };
                pairs[row] = low_halves(bits(0), bits(1));
            }
            if (word >= ROW_WORDS) continue;
#pragma unroll
            for (int row = 0; row < FILTER_LINES; ++row) words[row * ROW_WORDS + word] = pairs[row];
        }
    }

    INLINE unsigned diagonal(int slab, int filter_row, int d) const {
        return own_words[(slab * FILTER_ROWS + filter_row) * ROW_WORDS + 8 * d];
    }
};

INLINE void write_row(int channel, int row, const float (&sums)[Tile::OCTETS][4], float alpha, float bias, float beta) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int strip = 8 * half + lane() / 4;
        if (strip >= IMAGES * STRIPS) continue;
        unsigned char* first = shared_memory() + Tile::plane(channel) + Tile::row_offset(strip * STRIP + row);
#pragma unroll
        for (int j = 0; j < Tile::OCTETS; ++j) {
            T* pair = reinterpret_cast<T*>(first + j * Tile::OCTET_BYTES) + lane() % 4 * 2;
            float values[2] = {};
            if (ACCUMULATE || RESIDUAL) load<2>(pair, values, RESIDUAL || beta != 0);
#pragma unroll
            for (int e = 0; e < 2; ++e) {
                const float sum = sums[j][2 * half + e], scaled = BIAS ? alpha * sum + alpha * bias : alpha * sum;
                values[e] = output_value<ACCUMULATE>(scaled, values[e], beta, values[e]);
            }
            store<2>(pair, values);
        }
    }
}

using Sums = float[STRIP][Tile::OCTETS][4];

// A product is 16 deep: an octet of the rows of two steps.
template <class Meanwhile>
INLINE void add_slab(Sums& sums, const Item& item, int channel, int slab, Meanwhile meanwhile) {
    const Bands filter(channel);
    const int l = lane_for_rows();
    unrolled<STEPS, 2>([&](auto constant) INLINED {
        constexpr int step = decltype(constant)::VALUE;
        meanwhile();
        if (!meets_window(step) && !meets_window(step + 1)) return;
        const unsigned char* rows = window_row(item, channel, slab, l % 16, step + l / 16);
        unsigned bands[STRIP][DIAGONALS][2];
#pragma unroll
        for (int i = 0; i < STRIP * DIAGONALS * 2; ++i) {
            const int row = i / 2 / DIAGONALS, d = i / 2 % DIAGONALS, own_step = step + i % 2;
            if (contributes(own_step, row)) bands[row][d][i % 2] = filter.diagonal(slab, own_step - row, d);
        }
#pragma unroll
        for (int o = 0; o < Window::OCTETS; ++o) {
            unsigned a[4];
            load_matrices<4, false>(rows + o * Window::OCTET_BYTES, a);
#pragma unroll
            for (int i = 0; i < STRIP * DIAGONALS; ++i) {
                const int row = i / DIAGONALS, d = i % DIAGONALS, j = tile_octet(o, d);
                const bool first = j >= 0 && contributes(step, row), second = j >= 0 && contributes(step + 1, row);
                if (first && second) multiply_add(T{}, sums[row][j], a, bands[row][d]);
                else if (first) multiply_add(T{}, sums[row][j], {a[0], a[1]}, {bands[row][d][0]});
                else if (second) multiply_add(T{}, sums[row][j], {a[2], a[3]}, {bands[row][d][1]});
            }
        }
    });
}

// Whether a position is the last of `count`, or one of those that lie `apart` from the first on.
constexpr bool is_sampled(int position, int apart, int count) { return position % apart == 0 || position == count - 1; }

// The zeros around a band carry a NaN or an infinity of the window to all columns of DIAGONALS octets, in FILTER_ROWS
// rows, as far as the strip has those. So a sample of the sums tells of all. Without the vote, the assembler would put
// off the test, and keep the sums in registers until then.
INLINE bool are_finite(const Sums& sums) {
    float sample = 0;
#pragma unroll
    for (int e = 0; e < STRIP * Tile::OCTETS; ++e) {
        const int row = e / Tile::OCTETS, j = e % Tile::OCTETS;
        if (is_sampled(row, FILTER_ROWS, STRIP) && is_sampled(j, DIAGONALS, Tile::OCTETS))
            sample += sums[row][j][0] * sums[row][j][2];
    }
    return all_in_warp(is_finite(sample));
}

// Returns whether the warp's sums were finite.
template <class Meanwhile>
INLINE bool convolve(const Item& item, int channel, const Arguments& args, float bias, Meanwhile meanwhile) {
    Sums sums = {};
    unrolled<FILTER_DEPTH, 1>([&](auto slab) INLINED { add_slab(sums, item, channel, slab.VALUE, meanwhile); });
    const bool were_finite = are_finite(sums);
#pragma unroll
    for (int row = 0; row < STRIP; ++row)
        write_row(channel, row, sums[row], float(args.alpha), bias, float(args.beta));
    return were_finite;
}

// One sum of a strip without the band's zeros. It stops at the first NaN, which no later term can change.
INLINE float sum_by_terms(const Item& item, int channel, int strip, int row, int column, const T* filter) {
    float sum = 0;
#pragma unroll 1
    for (unsigned line = 0; line < FILTER_LINES && !is_nan(sum); ++line) {
        unsigned char* const values = window_row(item, channel, line / FILTER_ROWS, strip, row + line % FILTER_ROWS);
#pragma unroll 1
        for (int k = 0; k < FILTER_COLUMNS; ++k) {
            const unsigned at = column + k + SHIFT - PAD_COLUMNS, tap = line * FILTER_COLUMNS + k;
            if (at < 8 * Window::OCTETS)
                sum += widen(filter[FLIPPED ? TAPS - 1 - tap : tap]) * widen(*Window::in_row(values, at));
        }
    }
    return sum;
}

// Computes the NaNs among the lane's outputs again, while they and their window are still in shared memory.
INLINE void recompute_outputs(const Item& item, int first_channel, const Arguments& args) {
    constexpr unsigned COLUMNS = 2 * Tile::OCTETS, PER_STRIP = STRIP * COLUMNS;
    const unsigned l = opaque(lane());
#pragma unroll 1
    for (unsigned e = 0; e < WARP_CHANNELS * 2 * PER_STRIP; ++e) {
        const int channel = first_channel + e / (2 * PER_STRIP), strip = e / PER_STRIP % 2 * 8 + l / 4;
        const int row = e / COLUMNS % STRIP, column = e % COLUMNS / 2 * 8 + l % 4 * 2 + e % 2;
        const Corner at = {item.tile.image + strip / STRIPS, item.tile.channel + channel, item.tile.depth,
                           item.tile.row + strip % STRIPS * STRIP + row, item.tile.column + column};
        if (strip >= IMAGES * STRIPS || !Tile::has(at, item.batch)) continue;
        unsigned char* const outputs = shared_memory() + Tile::plane(channel) + Tile::row_offset(strip * STRIP + row);
        T& output = *Tile::in_row(outputs, column);
        if (!is_nan(widen(output))) continue;
        const float alpha = float(args.alpha), beta = float(args.beta), bias = BIAS ? widen(args.bias[at.channel]) : 0;
        const float sum = sum_by_terms(item, channel, strip, row, column, args.weights + at.channel * TAPS);
        const float residual = RESIDUAL ? widen(args.residual()[Given::offset(at)]) : 0;
        const float old = ACCUMULATE && beta != 0 ? widen(args.output[Tile::offset(at)]) : 0;
        narrow(output_value<ACCUMULATE>(alpha * sum + alpha * bias, residual, beta, old), output);
    }
}

// A channel's filter gradient, spread over its warp: in each filter row, lane l has a share of the
// column l / 4 of the octet l % OCTETS.
struct FilterGradient {
    static constexpr int OCTETS = FILTER_COLUMNS <= 8 ? 1 : FILTER_COLUMNS <= 16 ? 2 : 4;
    using Gram = float[DIAGONALS][4];
    using Factors = unsigned[STRIP][Tile::OCTETS][2];
    float totals[FILTER_LINES] = {};

    template <class Meanwhile>
    INLINE void add(const Item& item, int channel, Meanwhile meanwhile) {
        Factors given;
#pragma unroll
        for (int row = 0; row < STRIP; ++row) {
            const int strip = lane() % 16;
            const unsigned char* rows = Tile::row_address(channel, strip * STRIP + row, strip < IMAGES * STRIPS);
#pragma unroll
            for (int j = 0; j < Tile::OCTETS; ++j) load_matrices<2, true>(rows + j * Tile::OCTET_BYTES, given[row][j]);
        }
        unrolled<FILTER_DEPTH, 1>([&](auto slab) INLINED { add_slab(given, item, channel, slab.VALUE, meanwhile); });
    }

    // A product is 16 high: an octet of the rows of two steps. So gram[r] has the filter rows r - 1 and r.
    template <class Meanwhile>
    INLINE void add_slab(const Factors& given, const Item& item, int channel, int slab, Meanwhile meanwhile) {
        Gram gram[FILTER_ROWS + 1] = {};
        const int l = lane_for_rows();
        unrolled<STEPS, 2>([&](auto constant) INLINED {
            constexpr int step = decltype(constant)::VALUE;
            meanwhile();
            // Left to itself, the assembler puts off the diagonals' sums until their terms no longer fit the registers.
            if (step == 0 || CRAMPED) end_stretch(item.batch);
            const unsigned char* rows = window_row(item, channel, slab, l / 16 * 8 + l % 8, step + l / 8 % 2);
#pragma unroll
            for (int o = 0; o < Window::OCTETS; ++o) {
                if (!meets_window(step) && !meets_window(step + 1)) continue;
                unsigned a[4];
                load_matrices<4, true>(rows + o * Window::OCTET_BYTES, a);
#pragma unroll
                for (int i = 0; i < STRIP * DIAGONALS; ++i) {
                    const int row = i / DIAGONALS, d = i % DIAGONALS, j = tile_octet(o, d);
                    if (j >= 0 && (contributes(step, row) || contributes(step + 1, row)))
                        multiply_add(T{}, gram[step + 1 - row][d], a, given[row][j]);
                }
            }
#pragma unroll
            for (int i = 1; i <= 2; ++i) {
                const int done = step + i - STRIP;
                if (done >= 0 && done < FILTER_ROWS) add_diagonals(slab * FILTER_ROWS + done, gram[done], gram[done + 1]);
            }
        });
    }

    // In each of its two tile columns, a lane holds one element per octet of taps. That goes to the lane of the same
    // columns whose row is the tap's. Then the lanes of a row trade octets until each is left with one.
    INLINE void add_diagonals(int line, const Gram& lower, const Gram& upper) {
        const int k = lane() / 4, first_column = lane() % 4 * 2;
        float shares[OCTETS] = {};
#pragma unroll
        for (int octet = 0; 8 * octet < FILTER_COLUMNS; ++octet) {
#pragma unroll
            for (int e = 0; e < 2; ++e) {
                const int n = first_column + e, lead = (k - n + FIRST_TAP) >> 3;
                float own = 0;
#pragma unroll
                for (int maybe = floor_div(FIRST_TAP - 7, 8); maybe <= floor_div(FIRST_TAP + 7, 8); ++maybe) {
                    const int d = octet - maybe;
                    if (d >= 0 && d < DIAGONALS) own = lead == maybe ? lower[d][2 + e] + upper[d][e] : own;
                }
                const float share = value_of_lane(own, ((k + n - FIRST_TAP) & 7) * 4 + lane() % 4);
                shares[octet] = e ? shares[octet] + share : share;
            }
        }
#pragma unroll
        for (int half = OCTETS / 2; half > 0; half /= 2) {
            const bool is_upper = lane() & half;
#pragma unroll
            for (int i = 0; i < OCTETS / 2; ++i) {
                if (i >= half) continue;
                const float low = shares[i], high = shares[i + half];
                shares[i] = (is_upper ? high : low) + value_of_lane(is_upper ? low : high, lane() ^ half);
            }
        }
        totals[line] += shares[0];
    }

    // Returns whether the lane has a NaN.
    INLINE bool write(float* taps) {
        bool has_nan = false;
        const int column = lane() % OCTETS * 8 + lane() / 4;
#pragma unroll
        for (int row = 0; row < FILTER_LINES; ++row) {
#pragma unroll
            for (int other = OCTETS; other < 4; other *= 2) totals[row] += value_of_lane(totals[row], lane() ^ other);
            if (lane() % 4 < OCTETS && column < FILTER_COLUMNS) taps[row * FILTER_COLUMNS + column] = totals[row];
            has_nan |= is_nan(totals[row]);
        }
        return has_nan;
    }
};

// What an item adds to one element of its block's filter gradient, straight from the tensors.
INLINE float share_of_gradient(unsigned element, const Item& item, const Arguments& args) {
    const Corner tile = item.tile;
    const int channel = tile.channel + element / TAPS, line = element % TAPS / FILTER_COLUMNS;
    const int depth = tile.depth + line / FILTER_ROWS - PAD_DEPTH;
    const int down = line % FILTER_ROWS - PAD_ROWS, across = int(element % FILTER_COLUMNS) - PAD_COLUMNS;
    if (tile.depth >= Tile::DEPTH || unsigned(depth) >= unsigned(Window::DEPTH)) return 0;
    const auto term = [&](int image, int row, int column) INLINED {
        return widen(args.given[Given::offset({image, channel, tile.depth, row, column})]) *
               widen(args.window[Window::offset({image, channel, depth, row + down, column + across})]);
    };
    const Range rows = {tile.row, smaller(Tile::ROWS, Tile::HEIGHT - tile.row)};
    const Range columns = {tile.column, smaller(8 * Tile::OCTETS, Tile::WIDTH - tile.column)};
    return sum_of_terms<float>({tile.image, smaller(IMAGES, item.batch - tile.image)},
                               linked_positions(rows, {0, Window::HEIGHT}, 1, down),
                               linked_positions(columns, {0, Window::WIDTH}, 1, across), term);
}

// Channels-last, a multiprocessor holds one large block, and no other fills its pauses. So the last item's output and
// the next one's inputs are moved a little at a time, at the MOMENTS before the first two thirds of the steps.
constexpr bool SPREADS = CHANNELS_LAST;
constexpr int MOMENTS = SPREADS ? ceil_div(2 * WARP_CHANNELS * FILTER_DEPTH * ceil_div(STEPS, 2), 3) : 1;

// What is in registers on its way between the tensors and shared memory. With no `moment`, all of it moves at once.
struct Traffic {
    static constexpr bool READS_TILE = REDUCES || ACCUMULATE || RESIDUAL;
    static constexpr int TURNS = Window::TURNS + (READS_TILE ? Tile::TURNS : 0);
    Window::InFlight window;
    Tile::InFlight given, output;

    // Fills the ring with all but the last of the windows that a partition's first item needs.
    INLINE void prime(const Item& first, const Arguments& args) {
#pragma unroll 1
        for (int ahead = -smaller(first.tile.depth, PAD_DEPTH); ahead < LEAD; ++ahead) {
            const Item item = first.ahead(ahead);
#pragma unroll
            for (int turn = 0; turn < Window::TURNS; ++turn)
                Window::fetch(window, turn, args.window, item.window, item.batch);
            Window::place(window, item.in_ring());
        }
    }

    INLINE void fetch(const Item& item, const Arguments& args, int moment = -1) {
        const T* const tile = REDUCES ? args.given : RESIDUAL ? args.residual() : args.output;
        // Working out the same corner again makes large 2-D boxes spill.
        const Corner newest = LEAD ? item.ahead(LEAD).window : item.window;
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) {
            if (moment >= 0 && turn * MOMENTS / TURNS != moment) continue;
            if (turn < Window::TURNS) Window::fetch(window, turn, args.window, newest, item.batch);
            else Given::fetch(given, turn - Window::TURNS, tile, item.tile, item.batch);
        }
    }

    INLINE void place(const Item& item) const {
        Window::place(window, item.ahead(LEAD).in_ring());
        if (READS_TILE) Tile::place(given);
    }

    INLINE void send(const Item& item, const Arguments& args, int moment = -1) const {
#pragma unroll
        for (int turn = 0; turn < Tile::TURNS; ++turn)
            if (moment < 0 || turn * MOMENTS / Tile::TURNS == moment)
                Tile::send(output, turn, args.output, item.tile, item.batch);
    }
};

KERNEL(THREADS, RESIDENT_BLOCKS) depthwise_banded(const Arguments args) {
    for (int at = threadIdx.x; at < ZERO_BYTES / 4; at += THREADS) reinterpret_cast<unsigned*>(shared_memory())[at] = 0;
    wait_for_previous_kernel();
    if (REDUCES) admit_next_kernel();  // the fold
    const int first_channel = blockIdx.x % CHANNEL_BLOCKS * BLOCK_CHANNELS, partition = blockIdx.x / CHANNEL_BLOCKS;
    const int own = threadIdx.x / WARP * WARP_CHANNELS;
    const int items = ceil_div(args.batch, IMAGES) * (ROW_BOXES * COLUMN_BOXES * DEPTHS);
    const Partition walk(partition, args.partitions, items);
    const auto item = [&](int index) { return Item(index, first_channel, args.batch); };

    Traffic traffic;
    if (FILTER_DEPTH > 1) traffic.prime(item(walk.first), args);
    traffic.fetch(item(walk.first), args);
    float biases[WARP_CHANNELS];
#pragma unroll
    for (int c = 0; c < WARP_CHANNELS; ++c) {
        const int channel = smaller(first_channel + own + c, CHANNELS - 1);
        biases[c] = BIAS ? widen(args.bias[channel]) : 0;
        if (!REDUCES) Bands(own + c).fill(args.weights + channel * TAPS);
    }

    FilterGradient gradients[WARP_CHANNELS];
    int index = walk.first;
#pragma unroll 1
    do {
        traffic.place(item(index));
        __syncthreads();
        int moment = 0;
        const auto meanwhile = [&]() INLINED {
            if (!REDUCES && SPREADS && index != walk.first) traffic.send(item(index - walk.step), args, moment);
            if (index + walk.step < walk.end) traffic.fetch(item(index + walk.step), args, moment);
            ++moment;
        };
        bool all_finite = true;
        unrolled<WARP_CHANNELS, 1>([&](auto constant) INLINED {
            constexpr int c = decltype(constant)::VALUE;
            if constexpr (REDUCES) gradients[c].add(item(index), own + c, meanwhile);
            else all_finite &= convolve(item(index), own + c, args, biases[c], meanwhile);
        });
        if (!all_finite) recompute_outputs(item(opaque(index)), own, args);
        __syncthreads();
        if (!REDUCES) Tile::take(traffic.output);
        if (!REDUCES && !SPREADS) traffic.send(item(index), args);
        index += walk.step;
    } while (index < walk.end);
    if (!REDUCES && SPREADS) traffic.send(item(index - walk.step), args);

    if constexpr (REDUCES) {
        float* const sums = args.partials + (Offset(partition) * CHANNELS + first_channel) * TAPS;
        const int channels = smaller(BLOCK_CHANNELS, CHANNELS - first_channel);
        bool has_nan = false;
#pragma unroll
        for (int c = 0; c < WARP_CHANNELS; ++c)
            if (own + c < channels) has_nan |= gradients[c].write(sums + (own + c) * TAPS);
        recompute_nans(sums, channels * TAPS, has_nan, walk.first, walk.end, walk.step,
                       [&](int e, int again) INLINED { return share_of_gradient(e, item(again), args); });
    }
}
