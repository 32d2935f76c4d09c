// The second stage of a head: adds up what grouped_output.cu has left for each row and depth of the filter.
//
// Macros: GRID_IN_X and CHANNELS_LAST; CHANNELS, those of the output; DEPTH_AXIS and ROW_AXIS, each the taps, the
// stride, the dilation and the padding before; BIAS; and those of epilogue.cuh.
#include <epilogue.cuh>

template <int TAPS_, int STRIDE, int DILATION, int BEFORE>
struct LineAxis {
    static constexpr int TAPS = TAPS_;

    // Where an output takes a tap's sum from. Negative if it has none.
    static INLINE int source(int output, int tap, int size) {
        const int shift = tap * DILATION - BEFORE, at = GRID_IN_X ? output - shift : output * STRIDE + shift;
        if (at < 0 || (GRID_IN_X && at % STRIDE)) return -1;
        return (GRID_IN_X ? at / STRIDE : at) < size ? (GRID_IN_X ? at / STRIDE : at) : -1;
    }
};
using Depths = LineAxis<DEPTH_AXIS>;
using Rows = LineAxis<ROW_AXIS>;

struct Arguments : Residual<T> {
    const float* lines;  // [depth tap][row tap][channel][image][depth][row][column]
    const BIAS_T* bias;
    T* output;
    double alpha, beta;
    Divisor columns, rows, depths;  // of the output
    int images, source_depths, source_rows;
};

KERNEL(256) grouped_lines(const Arguments args) {
    wait_for_previous_kernel();
    const unsigned image = args.depths * args.rows * args.columns;
    const Offset plane = Offset(args.images) * args.source_depths * args.source_rows * args.columns;
    for (unsigned pixel = unsigned(thread_in_grid()); pixel < args.images * image;
         pixel += unsigned(threads_in_grid())) {
        const unsigned line = pixel / args.columns, slice = line / args.rows, n = slice / args.depths;
        float sums[CHANNELS] = {};
#pragma unroll
        for (int tap = 0; tap < Depths::TAPS * Rows::TAPS; ++tap) {
            const int depth = Depths::source(slice % args.depths, tap / Rows::TAPS, args.source_depths);
            const int row = Rows::source(line % args.rows, tap % Rows::TAPS, args.source_rows);
            if (depth < 0 || row < 0) continue;
            const unsigned at =
                ((n * args.source_depths + depth) * args.source_rows + row) * args.columns + pixel % args.columns;
#pragma unroll
            for (int c = 0; c < CHANNELS; ++c) sums[c] += args.lines[(tap * CHANNELS + c) * plane + at];
        }
#pragma unroll
        for (int c = 0; c < CHANNELS; ++c) {
            const unsigned at = CHANNELS_LAST ? pixel * CHANNELS + c : pixel + (n * (CHANNELS - 1) + c) * image;
            const float scaled = float(args.alpha) * (BIAS ? sums[c] + widen(args.bias[c]) : sums[c]);
            write_output(args.output[at], scaled, float(args.beta), RESIDUAL ? widen(args.residual()[at]) : 0.0f);
        }
    }
}
