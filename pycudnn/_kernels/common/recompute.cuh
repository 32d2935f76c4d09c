// Sums the NaNs of a filter gradient again, term by term.
//
// The fast loops also multiply by zeros: those of the padding, and those that fill a tile past the end of its tensor.
// Such a product is no term of the convolution, and with a NaN or an infinity it turns a sum into NaN. Any other sum
// is right as it is. So the loops mask nothing, and a block that ends up with a NaN goes through its items again.
#pragma once
#include <axis.cuh>

// The sum of term(depth, row, column) over a box. It stops at the first NaN, which no later term can change.
template <class Sum, class Term>
INLINE Sum sum_of_terms(Range depths, Range rows, Range columns, Term term) {
    constexpr int IN_FLIGHT = 4;
    const int last = columns.begin + columns.count - 1;
    Sum sum = 0;
#pragma unroll 1
    for (int depth = depths.begin; depth < depths.begin + depths.count; ++depth) {
#pragma unroll 1
        for (int row = rows.begin; row < rows.begin + rows.count; ++row) {
#pragma unroll 1
            for (int column = columns.begin; column <= last; column += IN_FLIGHT) {
#pragma unroll
                for (int i = 0; i < IN_FLIGHT; ++i) {
                    const Sum value = term(depth, row, smaller(column + i, last));
                    if (column + i <= last) sum += value;
                }
                if (is_nan(sum)) return sum;
            }
        }
    }
    return sum;
}

// The whole block calls this once it has written its `count` sums, each thread saying whether it wrote a NaN.
// share(element, item) is what one item adds to a sum. The block's items are those from `first` up to `end`.
template <class Sum, class Share>
INLINE void recompute_nans(Sum* sums, int count, bool wrote_nan, int first, int end, int step, Share share) {
    if (!any_in_block(wrote_nan)) return;
#pragma unroll 1
    for (int element = threadIdx.x; element < count; element += blockDim.x) {
        if (!is_nan(sums[element])) continue;
        Sum sum = 0;
#pragma unroll 1
        for (int item = first; item < end && !is_nan(sum); item += step) sum += share(element, item);
        sums[element] = sum;
    }
}
