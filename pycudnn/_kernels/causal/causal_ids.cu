// From the bounds that causal_bounds.cu leaves to the number of each token's sequence, or -1 for a token in none.
#include <numeric.cuh>

struct Arguments {
    const int* bounds;
    int* ids;
    int sequences, length;
};

KERNEL(256) causal_ids(const Arguments args) {
    wait_for_previous_kernel();
    for (Offset t = thread_in_grid(); t < args.length; t += threads_in_grid()) {
        // How many bounds are at most t.
        int low = 0, high = args.sequences + 1;
        while (low < high) {
            const int middle = low + (high - low) / 2;
            if (args.bounds[middle] <= t) low = middle + 1;
            else high = middle;
        }
        args.ids[t] = low <= args.sequences ? low - 1 : -1;
    }
}
