// Hashes pieces of memory, one in each block, so that the host can tell whether any of them has changed.
#include <numeric.cuh>

using Word = unsigned long long;

struct Piece {
    const unsigned char* start;
    Word bytes;
};

struct Arguments {
    const Piece* pieces;
    Word* hashes;
};

// Each bit of the value and of its position bears on all bits of the result, so changes do not cancel in a sum.
INLINE Word mixed(Word value, unsigned position) {
    Word bits = value + (position + 1) * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93ull;
    bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93ull;
    return bits ^ bits >> 32;
}

KERNEL(256) checksum(const Arguments args) {
    wait_for_previous_kernel();
    const auto [start, bytes] = args.pieces[blockIdx.x];
    const unsigned words = reinterpret_cast<Word>(start) % sizeof(Word) ? 0 : bytes / sizeof(Word);
    Word hash = 0;
#pragma unroll 8
    for (unsigned at = threadIdx.x; at < words; at += blockDim.x)
        hash += mixed(reinterpret_cast<const Word*>(start)[at], at);
    for (unsigned at = words * sizeof(Word) + threadIdx.x; at < bytes; at += blockDim.x) hash += mixed(start[at], at);
    hash = block_sum(hash, 1);
    if (threadIdx.x == 0) args.hashes[blockIdx.x] = hash;
}
