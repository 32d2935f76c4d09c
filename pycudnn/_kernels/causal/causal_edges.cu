// All that the states of a causal convolution touch, after causal_tiles.cu has done the rest.
//
// An initial state reaches the first REACH tokens of its sequence, its *head*; a final state holds the last. Few
// tokens are concerned, so a thread takes one channel of a whole sequence and computes each from its definition.
//
// Macros, besides those of causal.cuh: BACKWARD; INITIAL and FINAL, whether there are such states or their gradient;
// HAS_IDS and ID_T; HAS_BOUNDS, for the bounds that causal_bounds.cu leaves.
#include <causal.cuh>

struct Arguments {
    const T* x;
    const WEIGHT_T* weight;
    const BIAS_T* bias;
    const ID_T* ids;
    const int* bounds;
    const T* initial;
    const T* dy;
    const T* dfinal;
    T* out;         // y or dx
    T* states_out;  // the final states, or the gradient of the initial ones
    Sum* partials;  // [partitions][dweight, then dbias]
    Strides x_strides, weight_strides, bias_strides, id_strides, bound_strides, initial_strides, dy_strides,
        dfinal_strides, out_strides, states_out_strides;
    int channels, length, sequences, partitions;
    int reach;  // REACH, or any number of tokens where only final states are wanted
};

// Positions count from its first token. Negative ones lie in the initial state.
struct Sequence {
    const Arguments& args;
    const Filter& filter;
    const int channel, index;
    const int row = HAS_BOUNDS ? 0 : index;
    const int start = HAS_BOUNDS ? bound(index) : 0;
    const int length = HAS_BOUNDS ? bound(index + 1) - start : args.length;

    INLINE int bound(int i) const { return args.bounds[args.bound_strides.of(0, 0, i)]; }
    INLINE Offset token(const Strides& strides, int p) const { return strides.of(row, channel, start + p); }
    INLINE Offset column(const Strides& strides, int i) const { return strides.of(index, channel, i); }

    // The initial state has the id of the first token.
    INLINE ID_T id(int p) const { return HAS_IDS && length ? args.ids[args.id_strides.of(row, 0, larger(p, 0))] : 0; }
    INLINE bool reaches(int p, int later) const { return id(later) >= 0 && id(p) == id(later); }

    INLINE Sum value(int p) const {
        if (p >= 0) return widen(args.x[token(args.x_strides, p)]);
        return INITIAL ? widen(args.initial[column(args.initial_strides, args.reach + p)]) : 0;
    }

    INLINE Sum z(int t) const {
        Sum sum = filter.bias;
#pragma unroll
        for (int k = 0; k < WIDTH; ++k)
            if (reaches(t - lag(k), t)) sum += filter.taps[k] * value(t - lag(k));
        return sum;
    }

    INLINE Sum dz(int t) const { return through_activation(widen(args.dy[token(args.dy_strides, t)]), z(t)); }

    INLINE Sum gradient_at(int p) const {
        const int in_final = p - (length - args.reach);
        Sum sum = 0;
        if (FINAL && in_final >= 0 && reaches(p, length - 1))
            sum = widen(args.dfinal[column(args.dfinal_strides, in_final)]);
#pragma unroll 1
        for (int k = 0; k < WIDTH; ++k) {
            const int t = p + lag(k);
            if (0 <= t && t < length && reaches(p, t))
                sum += widen(args.weight[args.weight_strides.of(0, channel, k)]) * dz(t);
        }
        return sum;
    }

    INLINE int head() const { return INITIAL ? smaller(args.reach, length) : 0; }

    INLINE void forward() const {
        for (int t = 0; t < head(); ++t) narrow(id(t) < 0 ? 0 : activated(z(t)), args.out[token(args.out_strides, t)]);
        for (int i = 0; FINAL && i < args.reach; ++i) {
            const int p = length - args.reach + i;
            narrow(reaches(p, length - 1) ? value(p) : 0, args.states_out[column(args.states_out_strides, i)]);
        }
    }

    INLINE void backward(Filter& gradient) const {
        for (int i = 0; INITIAL && i < args.reach; ++i)
            narrow(gradient_at(i - args.reach), args.states_out[column(args.states_out_strides, i)]);
        const int tail = FINAL ? larger(length - args.reach, head()) : length;
        for (int t = 0; t < head(); ++t) narrow(gradient_at(t), args.out[token(args.out_strides, t)]);
        for (int t = tail; t < length; ++t) narrow(gradient_at(t), args.out[token(args.out_strides, t)]);
        for (int t = 0; t < head(); ++t) {
            if (id(t) < 0) continue;
            const Sum own = dz(t);
            gradient.bias += own;
#pragma unroll
            for (int k = 0; k < WIDTH; ++k)
                if (reaches(t - lag(k), t)) gradient.taps[k] += value(t - lag(k)) * own;
        }
    }
};

KERNEL(256) causal_edges(const Arguments args) {
    wait_for_previous_kernel();
    const int channel = thread_in_grid() % args.channels, partition = thread_in_grid() / args.channels;
    if (partition >= args.partitions) return;
    const Filter filter = BACKWARD || INITIAL ? load_filter(args, channel) : Filter{};
    Filter gradient = {};
    for (int index = partition; index < args.sequences; index += args.partitions) {
        const Sequence sequence = {args, filter, channel, index};
        if (BACKWARD) sequence.backward(gradient);
        else sequence.forward();
    }
    if (!BACKWARD) return;
    Sum* const row = args.partials + Offset(partition) * args.channels * (WIDTH + BIAS);
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) row[Offset(channel) * WIDTH + k] = gradient.taps[k];
    if (BIAS) row[Offset(args.channels) * WIDTH + channel] = gradient.bias;
}
