// The decode step of a causal convolution: new tokens are convolved with a state, and then enter it.
//
// A thread takes one channel of ROWS rows, and loads for all of them before it computes: the step is so short that
// waiting for memory is most of it.
//
// Macros, besides those of causal.cuh: STATE_T; ROWS; RING and CURSOR_T; HAS_SLOTS and SLOT_T; COLUMNS, the length of a
// state that is short enough to be shifted in registers, else 0; RUN, how many of those one access takes.
#include <causal.cuh>

struct Arguments {
    const T* x;
    const WEIGHT_T* weight;
    const BIAS_T* bias;
    const CURSOR_T* cursors;
    const SLOT_T* slots;
    STATE_T* state;
    T* out;
    Strides x_strides, weight_strides, bias_strides, cursor_strides, slot_strides, state_strides, out_strides;
    int batch, channels, length, slot_count, columns;
};

constexpr int HELD = COLUMNS ? COLUMNS : WIDTH - 1;

struct Row {
    // Whether it has a slot. If not, it gives zeros and touches no state.
    bool is_active;
    Offset state;
    // The column after the newest.
    int end;
    // The newest columns of the state, and then the next token.
    Sum tokens[HELD + 1];

    INLINE STATE_T* column(const Arguments& args, int i) const {
        return args.state + (state + i * args.state_strides.token);
    }

    INLINE void fetch(const Arguments& args, int row, int channel) {
        const Offset slot = HAS_SLOTS ? args.slots[args.slot_strides.of(0, 0, row)] : row;
        is_active = 0 <= slot && slot < args.slot_count;
        state = args.state_strides.of(is_active ? slot : 0, channel, 0);
        end = RING ? args.cursors[args.cursor_strides.of(0, 0, row)] % args.columns : args.columns;
        if (end < 0) end += args.columns;
#pragma unroll
        for (int i = 0; i < HELD; i += RUN) {
            const int at = COLUMNS ? i : end - HELD + i;
            load<RUN>(column(args, at < 0 ? at + args.columns : at), tokens + i, is_active);
        }
        tokens[HELD] = widen(args.x[args.x_strides.of(row, channel, 0)]);
    }

    INLINE void advance(const Arguments& args, const Filter& filter, int row, int channel) {
        const bool in_memory = is_active && !COLUMNS;
        for (int i = args.length; in_memory && !RING && i < args.columns; ++i)
            *column(args, i - args.length) = *column(args, i);
#pragma unroll 1
        for (int t = 0; t < args.length; ++t) {
            if (t > 0) tokens[HELD] = widen(args.x[args.x_strides.of(row, channel, t)]);
            Sum z = filter.bias;
#pragma unroll
            for (int k = 0; k < WIDTH; ++k) z += filter.taps[k] * tokens[HELD - lag(k)];
            narrow(is_active ? activated(z) : 0, args.out[args.out_strides.of(row, channel, t)]);
            const int at = RING ? (unsigned(end) + t) % args.columns : args.columns - args.length + t;
            if (in_memory && at >= 0) narrow(tokens[HELD], *column(args, at));
#pragma unroll
            for (int i = 0; i < HELD; ++i) tokens[i] = tokens[i + 1];
        }
#pragma unroll
        for (int i = 0; i < COLUMNS; i += RUN)
            if (is_active) store<RUN>(column(args, i), tokens + i);
    }
};

KERNEL(256) causal_update(const Arguments args) {
    wait_for_previous_kernel();
    const unsigned columns = (args.channels + blockDim.x - 1) / blockDim.x;
    const int channel = blockIdx.x % columns * blockDim.x + threadIdx.x, first = blockIdx.x / columns * ROWS;
    if (channel >= args.channels) return;
    const Filter filter = load_filter(args, channel);
    Row rows[ROWS];
    // Past the last row, that one is fetched again: a branch would make each row wait for the one before.
#pragma unroll
    for (int r = 0; r < ROWS; ++r) rows[r].fetch(args, smaller(first + r, args.batch - 1), channel);
#pragma unroll
    for (int r = 0; r < ROWS; ++r)
        if (first + r < args.batch) rows[r].advance(args, filter, first + r, channel);
}
