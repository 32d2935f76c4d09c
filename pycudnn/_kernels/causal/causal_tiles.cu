// The causal convolution, forward or backward, in one read of its operands. States are left to causal_edges.cu.
//
// A thread keeps LANES channels, and takes one *tile* of them after another: STRIP tokens, DILATION apart. It loads
// a tile and its halo into registers, all at once, so tiles are independent and need no shared memory. The backward
// pass computes the sum before the activation again.
//
// Macros, besides those of causal.cuh: BACKWARD; LANES; STRIP; THREADS; RESIDENT_BLOCKS; CHANNELS_FIRST_IN_BLOCK,
// whether neighbouring threads take neighbouring channels or tiles; PACKED and ID_T, whether tokens have ids and their
// type; SKIPS_ROW_HEADS and SKIPS_SEQUENCE_HEADS, for the tokens that a state reaches; X_ACCESS, DY_ACCESS, OUT_ACCESS
// and ID_ACCESS, the arguments of Access.
#include <causal.cuh>

struct Arguments {
    const T* x;
    const WEIGHT_T* weight;
    const BIAS_T* bias;
    const ID_T* ids;
    const T* dy;
    T* out;         // y or dx
    Sum* partials;  // [partitions][dweight, then dbias]
    Strides x_strides, weight_strides, bias_strides, id_strides, dy_strides, out_strides;
    int channels, length, tiles_per_row, tiles, partitions;
    int width;  // of a block, in threads that take different channels
};

constexpr int HALO = WIDTH - 1;
// The dx of a tile needs the gradients of the outputs after it too.
constexpr int OUTPUTS = STRIP + (BACKWARD ? HALO : 0);

// Positions count from the tile's first token, in steps of DILATION.
struct Tile {
    int row, channel, first, length;

    INLINE int token(int j) const { return first + j * DILATION; }
    INLINE bool has(int j) const { return unsigned(token(j)) < unsigned(length); }
};

// How an operand is reached: so many channels or tokens at a time. A stride is compiled in unless it is negative
// here, which spares every access the arithmetic for its address.
template <int CHANNELS, int TOKENS, Offset CHANNEL_STRIDE, Offset TOKEN_STRIDE>
struct Access {
    static constexpr int CHANNEL_RUN = CHANNELS, TOKEN_RUN = TOKENS, RUN = CHANNELS * TOKENS;

    static INLINE Offset offset(const Strides& given, const Tile& tile, int c, int j) {
        const Strides strides = {given.batch, CHANNEL_STRIDE < 0 ? given.channel : CHANNEL_STRIDE,
                                 TOKEN_STRIDE < 0 ? given.token : TOKEN_STRIDE};
        return strides.of(tile.row, tile.channel, tile.first) + strides.of(0, c, j * DILATION);
    }
};

// An operand at the positions from -BEFORE up to OUTPUTS, still packed. A run of tokens is inside its row or outside.
template <int BEFORE, class Its>
struct Window {
    static constexpr int LEAD = ceil_div(BEFORE, Its::TOKEN_RUN) * Its::TOKEN_RUN;
    static constexpr int RUNS = ceil_div(LEAD + OUTPUTS, Its::TOKEN_RUN);
    using Packed = Pack<T, Its::RUN>;
    Packed packs[RUNS][LANES / Its::CHANNEL_RUN];

    INLINE void fetch(const T* operand, const Strides& strides, const Tile& tile) {
#pragma unroll
        for (int e = 0; e < RUNS * LANES; e += Its::CHANNEL_RUN) {
            const int j = e / LANES * Its::TOKEN_RUN - LEAD, c = e % LANES;
            Packed pack = {};
            if (tile.has(j)) pack = *reinterpret_cast<const Packed*>(operand + Its::offset(strides, tile, c, j));
            packs[e / LANES][c / Its::CHANNEL_RUN] = pack;
        }
    }

    INLINE Sum at(int c, int j) const {
        const Packed& pack = packs[(j + LEAD) / Its::TOKEN_RUN][c / Its::CHANNEL_RUN];
        const int e = c % Its::CHANNEL_RUN + (j + LEAD) % Its::TOKEN_RUN;
        if constexpr (Packed::PAIRS) return half_of_pair<T>(pack.words[e / 2], e % 2);
        else return widen(pack.words[e]);
    }

    template <class Element>
    static INLINE Sum half_of_pair(unsigned pair, bool is_high) {
        return is_high ? widen_high(Element{}, pair) : widen(Element{(unsigned short)pair});
    }
};

INLINE ID_T id_at(const Arguments& args, const Tile& tile, int j) {
    return args.ids[Access<ID_ACCESS>::offset(args.id_strides, tile, 0, j)];
}

// Which terms count. The others are skipped, not multiplied by zero, so that a NaN stays in its sequence.
struct SomeLinks {
    using Bits = Select<OUTPUTS <= 32, unsigned, unsigned long long>::Type;
    const Tile& tile;
    Bits by_tap[WIDTH];

    INLINE SomeLinks(const Arguments& args, const Tile& tile) : tile(tile), by_tap{} {
        ID_T ids[HALO + OUTPUTS];
#pragma unroll
        for (int j = -HALO; PACKED && j < OUTPUTS; ++j) ids[HALO + j] = tile.has(j) ? id_at(args, tile, j) : -1;
#pragma unroll
        for (int j = 0; j < OUTPUTS; ++j) {
            bool counts = PACKED ? ids[HALO + j] >= 0 : !BACKWARD || tile.has(j);
            if (SKIPS_ROW_HEADS) counts = counts && tile.token(j) >= REACH;
            if (SKIPS_SEQUENCE_HEADS) counts = counts && ids[j] == ids[HALO + j];
#pragma unroll
            for (int k = 0; k < WIDTH; ++k) by_tap[k] |= Bits(counts && (!PACKED || ids[j + k] == ids[HALO + j])) << j;
        }
    }

    INLINE bool has(int j, int tap = HALO) const { return by_tap[tap] >> j & 1; }
    INLINE bool is_inside(int j) const { return tile.has(j); }
};

// For most tiles: those that lie inside one sequence, halo and all.
struct AllLinks {
    static INLINE bool hold_for(const Arguments& args, const Tile& tile) {
        if (!tile.has(-HALO) || !tile.has(OUTPUTS - 1)) return false;
        if (!PACKED) return true;
        const ID_T first = id_at(args, tile, -HALO);
        ID_T differences = 0;
#pragma unroll
        for (int j = 1 - HALO; j < OUTPUTS; ++j) differences |= id_at(args, tile, j) ^ first;
        return first >= 0 && !differences;
    }

    INLINE bool has(int, int = HALO) const { return true; }
    INLINE bool is_inside(int) const { return true; }
};

// Stores the run of tokens that position j completes, if it does.
template <class Its, class Links>
INLINE void store_up_to(const Arguments& args, const Tile& tile, const Links& links, int j,
                        const Sum (&values)[STRIP][LANES]) {
    const int first = j + 1 - Its::TOKEN_RUN;
    if (first < 0 || first % Its::TOKEN_RUN || !links.is_inside(first)) return;
#pragma unroll
    for (int c = 0; c < LANES; c += Its::CHANNEL_RUN) {
        Sum run[Its::RUN];
#pragma unroll
        for (int e = 0; e < Its::RUN; ++e) run[e] = values[first + e / Its::CHANNEL_RUN][c + e % Its::CHANNEL_RUN];
        store<Its::RUN>(args.out + Its::offset(args.out_strides, tile, c, first), run);
    }
}

using XWindow = Window<HALO, Access<X_ACCESS>>;
using DyWindow = Window<0, Access<DY_ACCESS>>;

template <class Links>
INLINE void compute(const Arguments& args, const Tile& tile, const Links& links, const XWindow& x, const DyWindow& dy,
                    const Filter (&filters)[LANES], Filter (&gradients)[LANES]) {
    Sum results[STRIP][LANES] = {};
#pragma unroll
    for (int j = 0; j < OUTPUTS; ++j) {
#pragma unroll
        for (int c = 0; c < LANES; ++c) {
            Sum z = filters[c].bias;
#pragma unroll
            for (int k = 0; k < WIDTH; ++k) z = links.has(j, k) ? z + filters[c].taps[k] * x.at(c, j + k - HALO) : z;
            if (!BACKWARD) {
                results[j % STRIP][c] = links.has(j) ? activated(z) : 0;
                continue;
            }
            const Sum dz = through_activation(dy.at(c, j), z);
            if (BIAS && j < STRIP && links.has(j)) gradients[c].bias += dz;
#pragma unroll
            for (int k = 0; k < WIDTH; ++k) {
                const int i = j + k - HALO;
                if (0 <= i && i < STRIP && links.has(j, k)) results[i][c] += filters[c].taps[k] * dz;
                const bool meets_x = PACKED || i >= 0 || links.is_inside(i);
                if (j < STRIP && links.has(j, k) && meets_x) gradients[c].taps[k] += x.at(c, i) * dz;
            }
        }
        store_up_to<Access<OUT_ACCESS>>(args, tile, links, j - (OUTPUTS - STRIP), results);
    }
}

// Adds up the gradients of the threads that have the same channels, in a fixed order.
INLINE void reduce(const Arguments& args, const Filter (&gradients)[LANES], int column, int depth, int partition,
                   int first_channel) {
    constexpr int PER_CHANNEL = WIDTH + BIAS;
    const int count = args.width * LANES * PER_CHANNEL, pitch = count | 1;  // odd, so that rows fall in different banks
    Sum* const table = reinterpret_cast<Sum*>(shared_memory());
#pragma unroll
    for (int e = 0; e < LANES * PER_CHANNEL; ++e) {
        const Filter& gradient = gradients[e / PER_CHANNEL];
        const int k = e % PER_CHANNEL;
        table[depth * pitch + column * LANES * PER_CHANNEL + e] = k < WIDTH ? gradient.taps[k % WIDTH] : gradient.bias;
    }
    __syncthreads();
    Sum* const row = args.partials + Offset(partition) * args.channels * PER_CHANNEL;
    for (int e = threadIdx.x; e < count; e += THREADS) {
        Sum total = 0;
        for (int d = 0; d < THREADS / args.width; ++d) total += table[d * pitch + e];
        const Offset channel = first_channel + e / PER_CHANNEL, k = e % PER_CHANNEL;
        if (channel < args.channels)
            row[k < WIDTH ? channel * WIDTH + k : Offset(args.channels) * WIDTH + channel] = total;
    }
}

KERNEL(THREADS, RESIDENT_BLOCKS) causal_tiles(const Arguments args) {
    wait_for_previous_kernel();
    if (BACKWARD) admit_next_kernel();  // the fold
    const unsigned columns = gridDim.x / args.partitions, depths = THREADS / args.width;
    const unsigned column = CHANNELS_FIRST_IN_BLOCK ? threadIdx.x % args.width : threadIdx.x / depths;
    const unsigned depth = CHANNELS_FIRST_IN_BLOCK ? threadIdx.x / args.width : threadIdx.x % depths;
    const int partition = blockIdx.x / columns, first_channel = blockIdx.x % columns * args.width * LANES;
    const int channel = first_channel + column * LANES;

    Filter gradients[LANES] = {};
    if (channel < args.channels) {
        Filter filters[LANES];
#pragma unroll
        for (int c = 0; c < LANES; ++c) filters[c] = load_filter(args, channel + c);
#pragma unroll 1
        for (unsigned index = partition * depths + depth; index < args.tiles; index += args.partitions * depths) {
            const int row = index / args.tiles_per_row, within = index % args.tiles_per_row;
            const int first = within / DILATION * (STRIP * DILATION) + within % DILATION;
            const Tile tile = {row, channel, first, args.length};
            XWindow x;
            DyWindow dy;
            x.fetch(args.x, args.x_strides, tile);
            if (BACKWARD) dy.fetch(args.dy, args.dy_strides, tile);
            // Where a warp's threads take different tiles, it would often have to go both ways.
            if (CHANNELS_FIRST_IN_BLOCK && AllLinks::hold_for(args, tile))
                compute(args, tile, AllLinks(), x, dy, filters, gradients);
            else
                compute(args, tile, SomeLinks(args, tile), x, dy, filters, gradients);
        }
    }
    if (BACKWARD) reduce(args, gradients, column, depth, partition, first_channel);
}
