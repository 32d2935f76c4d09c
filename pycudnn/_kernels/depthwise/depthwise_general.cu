// Any depthwise problem, with every size a run-time argument: the fallback where no tiling fits.
//
// Macros: T and BIAS_T, the element types; one of FORWARD, BACKWARD_DATA and BACKWARD_FILTER; those of epilogue.cuh.
#include <epilogue.cuh>

using Sum = SumOf<T>;

struct Axis { Offset x_size, y_size, taps, stride, dilation, before; };

// A position in x or y, or a tap of w as (filter, channel in the group, ...).
struct Index { Offset n, c, at[3]; };

struct Arguments : Residual<T> {
    const T* first;      // x, dy, x
    const T* second;     // w, w, dy
    const BIAS_T* bias;  // may be null
    void* result;        // y, dx, or the partial sums of dw as [partitions][elements of dw]
    double alpha, beta;
    Offset batch, groups, x_per_group, y_per_group, channels_last, w_channels_last, partitions;
    Axis axes[3];
};

// A packed tensor of either layout.
struct Tensor {
    Offset channels, sizes[3];
    bool channels_last;

    INLINE Offset plane() const { return sizes[0] * sizes[1] * sizes[2]; }

    INLINE Offset offset(const Index& i) const {
        const Offset pixel = (i.at[0] * sizes[1] + i.at[1]) * sizes[2] + i.at[2];
        return channels_last ? (i.n * plane() + pixel) * channels + i.c : (i.n * channels + i.c) * plane() + pixel;
    }

    INLINE Index index(Offset offset) const {
        const Offset within = offset % (channels * plane());
        const Offset pixel = channels_last ? within / channels : within % plane();
        return {offset / (channels * plane()), channels_last ? within % channels : within / plane(),
                {pixel / sizes[2] / sizes[1], pixel / sizes[2] % sizes[1], pixel % sizes[2]}};
    }
};

struct Tensors {
    Tensor x, y, w;

    INLINE explicit Tensors(const Arguments& args) {
        const Axis* a = args.axes;
        x = {args.groups * args.x_per_group, {a[0].x_size, a[1].x_size, a[2].x_size}, args.channels_last != 0};
        y = {args.groups * args.y_per_group, {a[0].y_size, a[1].y_size, a[2].y_size}, args.channels_last != 0};
        w = {args.x_per_group, {a[0].taps, a[1].taps, a[2].taps}, args.w_channels_last != 0};
    }
};

// The coordinate in the other tensor that a tap links to this one; negative if there is none.
INLINE Offset x_under(const Axis& axis, Offset y, Offset tap) {
    const Offset x = y * axis.stride + tap * axis.dilation - axis.before;
    return x < axis.x_size ? x : -1;
}

INLINE Offset y_over(const Axis& axis, Offset x, Offset tap) {
    const Offset scaled = x + axis.before - tap * axis.dilation;
    return scaled % axis.stride == 0 && scaled / axis.stride < axis.y_size ? scaled / axis.stride : -1;
}

#ifdef BACKWARD_FILTER
// A block sums one element of dw over one partition of the positions in dy.
KERNEL(256) depthwise_general(const Arguments args) {
    wait_for_previous_kernel();
    const Tensors tensors(args);
    const Offset elements = tensors.y.channels * tensors.w.channels * tensors.w.plane();
    const Tensor positions = {1, {tensors.y.sizes[0], tensors.y.sizes[1], tensors.y.sizes[2]}, false};
    for (Offset job = blockIdx.x; job < elements * args.partitions; job += gridDim.x) {
        const Index tap = tensors.w.index(job % elements);
        Sum total = 0;
        for (Offset p = job / elements * blockDim.x + threadIdx.x; p < args.batch * positions.plane();
             p += args.partitions * blockDim.x) {
            Index y = positions.index(p), x = y;
            y.c = tap.n;
            x.c = tap.n / args.y_per_group * args.x_per_group + tap.c;
#pragma unroll
            for (int a = 0; a < 3; ++a) x.at[a] = x_under(args.axes[a], y.at[a], tap.at[a]);
            if (x.at[0] >= 0 && x.at[1] >= 0 && x.at[2] >= 0)
                total += widen(args.first[tensors.x.offset(x)]) * widen(args.second[tensors.y.offset(y)]);
        }
        total = block_sum(total, 1);
        if (threadIdx.x == 0) static_cast<Sum*>(args.result)[job] = total;
        __syncthreads();
    }
}
#else
#ifdef FORWARD
constexpr bool TO_Y = true;
#else
constexpr bool TO_Y = false;
#endif

// A thread computes one element of y or dx.
KERNEL(256) depthwise_general(const Arguments args) {
    wait_for_previous_kernel();
    const Tensors tensors(args);
    const Tensor &source = TO_Y ? tensors.x : tensors.y, &target = TO_Y ? tensors.y : tensors.x;
    const Offset sources = TO_Y ? args.x_per_group : args.y_per_group;
    const Offset targets = TO_Y ? args.y_per_group : args.x_per_group;
    for (Offset e = thread_in_grid(); e < args.batch * target.channels * target.plane(); e += threads_in_grid()) {
        const Index out = target.index(e);
        Index in = out, tap;
        const auto link = [&](int a) {
            in.at[a] = TO_Y ? x_under(args.axes[a], out.at[a], tap.at[a]) : y_over(args.axes[a], out.at[a], tap.at[a]);
            return in.at[a] >= 0;
        };
        Sum total = args.bias ? widen(args.bias[out.c]) : 0;
        for (Offset member = 0; member < sources; ++member) {
            in.c = out.c / targets * sources + member;
            tap.n = TO_Y ? out.c : in.c;
            tap.c = TO_Y ? member : out.c % targets;
            for (tap.at[0] = 0; tap.at[0] < args.axes[0].taps; ++tap.at[0]) {
                if (!link(0)) continue;
                for (tap.at[1] = 0; tap.at[1] < args.axes[1].taps; ++tap.at[1]) {
                    if (!link(1)) continue;
                    for (tap.at[2] = 0; tap.at[2] < args.axes[2].taps; ++tap.at[2]) {
                        if (link(2))
                            total += widen(args.first[source.offset(in)]) * widen(args.second[tensors.w.offset(tap)]);
                    }
                }
            }
        }
        const Sum residual = RESIDUAL ? widen(args.residual()[e]) : 0;
        write_output(static_cast<T*>(args.result)[e], Sum(args.alpha) * total, Sum(args.beta), residual);
    }
}
#endif
