// A box of a 16-bit tensor at one depth in shared memory, one *plane* per channel whatever the tensor's layout.
//
// A plane is cut into *octets* of eight columns. An octet holds the rows of all the box's images one after
// another, 16 bytes each, which is the form that load_matrices reads. No padding rows are kept.
//
// Macros: T, CHANNELS_LAST, CHANNELS, BLOCK_CHANNELS, WARPS, IMAGES and STRIP.
#pragma once
#include <warp.cuh>

constexpr int WARP = 32, THREADS = WARP * WARPS;

constexpr int power_of_two_above(int count) { return count > 1 ? 2 * power_of_two_above(ceil_div(count, 2)) : 1; }

// Where a box begins in its tensor. Its columns may begin before the tensor's.
struct Corner {
    int image, channel, depth, row, column;
};

// DEPTH, HEIGHT, WIDTH and the strides are the tensor's. One access to it takes VECTOR channels if it is
// channels-last, else columns. PITCH is the rows from one octet to the next, and AT where the planes begin in
// shared memory.
template <int DEPTH_, int HEIGHT_, int WIDTH_, int ROWS_, int OCTETS_, int VECTOR, int PITCH, int AT,
          Offset IMAGE_STRIDE, Offset CHANNEL_STRIDE, Offset DEPTH_STRIDE, Offset ROW_STRIDE, Offset COLUMN_STRIDE>
struct Planes {
    static constexpr int DEPTH = DEPTH_, HEIGHT = HEIGHT_, WIDTH = WIDTH_, ROWS = ROWS_, OCTETS = OCTETS_;
    static constexpr int OCTET_BYTES = 16 * PITCH, PLANE_BYTES = OCTETS * OCTET_BYTES;

    // A thread moves one *piece* per turn: two columns of VECTOR channels, or VECTOR columns of all the block's
    // channels. Channels-last, threads are laid over vectors, pairs of columns, rows and octets, each a power of two,
    // so that a thread's pieces are constant distances apart.
    static constexpr int VECTORS = CHANNELS_LAST ? BLOCK_CHANNELS / VECTOR : 8 * OCTETS / VECTOR;
    static constexpr int STACKED = IMAGES * ROWS, SPOTS = larger(THREADS / (4 * VECTORS), 1);
    static constexpr int TURN_ROWS = smaller(SPOTS, power_of_two_above(STACKED)), TURN_OCTETS = SPOTS / TURN_ROWS;
    static constexpr int OCTET_TURNS = ceil_div(OCTETS, TURN_OCTETS);
    static constexpr int TURNS =
        CHANNELS_LAST ? ceil_div(STACKED, TURN_ROWS) * OCTET_TURNS : ceil_div(VECTORS * STACKED, THREADS);
    static constexpr int ACCESSES = CHANNELS_LAST ? 2 : BLOCK_CHANNELS;
    static constexpr typename Select<CHANNELS_LAST, int, Offset>::Type ACCESS_STRIDE =
        CHANNELS_LAST ? COLUMN_STRIDE : CHANNEL_STRIDE;

    using Vector = Pack<T, VECTOR>;
    using InFlight = Vector[TURNS][ACCESSES];

    // Channels-last vectors that are moved side by side are skewed into different banks.
    static INLINE int plane(int channel) {
        return AT + channel * PLANE_BYTES + (CHANNELS_LAST ? channel / VECTOR * larger(128 / VECTORS, 16) : 0);
    }

    // A warp reads every STRIP-th row at once. If STRIP is even, those would share banks, so rows are swizzled.
    static INLINE int row_offset(int row) { return 16 * (row ^ (row >> 3 & (smaller(STRIP & -STRIP, 8) - 1))); }

    struct Piece {
        int in_tensor, in_shared;
        bool exists, in_rows;
        int channel, column;

        // Whether the tensor has what that access is for.
        INLINE bool has(int access) const {
            const int c = channel + (CHANNELS_LAST ? 0 : access), w = column + (CHANNELS_LAST ? access : 0);
            return in_rows && (CHANNELS % BLOCK_CHANNELS == 0 || c < CHANNELS) && unsigned(w) < unsigned(WIDTH);
        }
    };

    static INLINE Piece piece(int turn, Corner corner, int batch) {
        // Otherwise every turn has offsets of its own, and too many of those do not fit the registers for good.
        const unsigned thread = !CHANNELS_LAST && TURNS > 7 ? opaque(threadIdx.x) : threadIdx.x;
        const unsigned index = thread + (CHANNELS_LAST ? 0 : turn * THREADS);
        const unsigned vector = index % VECTORS, rest = index / VECTORS;
        const int stacked = CHANNELS_LAST ? turn / OCTET_TURNS * TURN_ROWS + rest / 4 % TURN_ROWS : rest;
        const int octet = CHANNELS_LAST ? turn % OCTET_TURNS * TURN_OCTETS + rest / 4 / TURN_ROWS % TURN_OCTETS
                                        : vector * VECTOR / 8;
        const int in_octet = CHANNELS_LAST ? rest % 4 * 2 : vector * VECTOR % 8, column = 8 * octet + in_octet;
        const int channel = CHANNELS_LAST ? vector * VECTOR : 0;
        const int image = IMAGES > 1 ? unsigned(stacked) / ROWS : 0, row = stacked - image * ROWS;
        const bool exists = stacked < STACKED && octet < OCTETS;
        return {int(offset({image, channel, 0, row, column})),
                plane(channel) + octet * OCTET_BYTES + row_offset(stacked) + 2 * in_octet,
                exists,
                exists && corner.image + image < batch && corner.depth < DEPTH && corner.row + row < HEIGHT,
                corner.channel + channel,
                corner.column + column};
    }

    // Whether the tensor has an element, none of whose coordinates is negative.
    static INLINE bool has(Corner at, int batch) {
        return at.image < batch && at.channel < CHANNELS && at.depth < DEPTH && at.row < HEIGHT && at.column < WIDTH;
    }

    static INLINE Offset offset(Corner at) {
        return at.image * IMAGE_STRIDE + at.channel * CHANNEL_STRIDE + at.depth * DEPTH_STRIDE + at.row * ROW_STRIDE +
               at.column * COLUMN_STRIDE;
    }

    // From the tensor to registers, without waiting for the data. What the tensor lacks becomes zero.
    static INLINE void fetch(InFlight& vectors, int turn, const T* tensor, Corner corner, int batch) {
        const Piece at = piece(turn, corner, batch);
        const T* first = tensor + offset(corner) + at.in_tensor;
#pragma unroll
        for (int a = 0; a < ACCESSES; ++a) {
            vectors[turn][a] = {};
            if (at.has(a)) vectors[turn][a] = *reinterpret_cast<const Vector*>(first + a * ACCESS_STRIDE);
        }
    }

    // From registers to the planes, or to another set of them that lies `beyond` bytes further on.
    static INLINE void place(const InFlight& vectors, int beyond = 0) {
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) {
            Piece at = piece(turn, {}, 0);
            at.in_shared += beyond;
            const Vector* from = vectors[turn];
            if (!at.exists) continue;
#if CHANNELS_LAST
#pragma unroll
            for (int i = 0; i < Vector::WORDS; ++i) {
                in_plane<unsigned>(at, 2 * i) = low_halves(from[0].words[i], from[1].words[i]);
                in_plane<unsigned>(at, 2 * i + 1) = high_halves(from[0].words[i], from[1].words[i]);
            }
#else
#pragma unroll
            for (int a = 0; a < ACCESSES; ++a) in_plane<Vector>(at, a) = from[a];
#endif
        }
    }

    // From the planes to registers. A thread has the same pieces as in `place`.
    static INLINE void take(InFlight& vectors) {
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) {
            const Piece at = piece(turn, {}, 0);
            Vector* to = vectors[turn];
#if CHANNELS_LAST
#pragma unroll
            for (int i = 0; i < Vector::WORDS; ++i) {
                const unsigned even = at.exists ? in_plane<unsigned>(at, 2 * i) : 0;
                const unsigned odd = at.exists ? in_plane<unsigned>(at, 2 * i + 1) : 0;
                to[0].words[i] = low_halves(even, odd);
                to[1].words[i] = high_halves(even, odd);
            }
#else
#pragma unroll
            for (int a = 0; a < ACCESSES; ++a) {
                to[a] = {};
                if (at.exists) to[a] = in_plane<Vector>(at, a);
            }
#endif
        }
    }

    // From registers to the tensor.
    static INLINE void send(const InFlight& vectors, int turn, T* tensor, Corner corner, int batch) {
        const Piece at = piece(turn, corner, batch);
        T* first = tensor + offset(corner) + at.in_tensor;
#pragma unroll
        for (int a = 0; a < ACCESSES; ++a)
            if (at.has(a)) store_whole(first + a * ACCESS_STRIDE, vectors[turn][a]);
    }

    template <class Value>
    static INLINE Value& in_plane(const Piece& at, int channel) {
        return *reinterpret_cast<Value*>(shared_memory() + at.in_shared + channel * PLANE_BYTES);
    }

    // A column of the row that begins there in the first octet.
    static INLINE T* in_row(unsigned char* row, unsigned column) {
        return reinterpret_cast<T*>(row + column / 8 * OCTET_BYTES) + column % 8;
    }

    // Where load_matrices finds a row in the first octet. One that is not `present` comes from the zeros at the start
    // of shared memory, in the banks that it would have.
    static INLINE unsigned char* row_address(int channel, int row, bool present, int beyond = 0) {
        const int own = plane(channel) + row_offset(row);
        return shared_memory() + (present ? own + beyond : own & 127);
    }
};
