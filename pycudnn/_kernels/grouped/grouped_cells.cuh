// Brings the windows of a box into shared memory as the tensor cores read them, whatever the tensor's layout.
//
// A *cell* has one pixel's channels side by side, each group's filled up with zeros to whole 16-byte chunks.
// Padding is cells of zeros. Aligned channels-last pixels are copied straight into their cells. Anything else first
// arrives as it lies in the tensor, and is then gathered.
#pragma once
#include <grouped_tensor.cuh>

struct CellLayout {
    // A thread goes down a column of cells, in turns with so many teams as `starts` has rows.
    Extents extents, starts;
    Divisor start_count;
    int row_pitch, depth_pitch;  // in bytes
    BoxLayout as_in_tensor;
};

// A cell has PIECES pieces of WIDTH channels. With FOLDS, a piece has those for each tap of a filter row, which fills
// the chunks better if there are few channels; there is then a cell for each column of the grid.
template <class Depths, class Rows, class Columns, bool IS_GATHERED, bool FOLDS, int PIECES, int WIDTH>
struct Cells {
    static constexpr bool GATHERS = IS_GATHERED;
    static constexpr int FOLDED_TAPS = FOLDS ? Columns::TAPS : 1;
    static constexpr int PIECE_CHUNKS = ceil_div(FOLDED_TAPS * WIDTH, 8), CHUNKS = PIECES * PIECE_CHUNKS;
    // Neighbouring positions' cells are an odd number of chunks apart, so that eight of them share no bank.
    static constexpr int STEP = FOLDS ? 1 : Columns::STEP, STEP_BYTES = 16 * (STEP * CHUNKS | 1);
    using Chunk = Pack<T, 8>;

    const Cut& cut;
    const CellLayout& layout;
    const T* const source;
    const Range channels;
    const Tensor<!GATHERS> tensor = {cut, layout.as_in_tensor};

    static constexpr int column_bytes(unsigned column) {
        return column / STEP * STEP_BYTES + column % STEP * (16 * CHUNKS);
    }
    INLINE int cell_bytes(Point at) const {
        return at.depth * layout.depth_pitch + at.row * layout.row_pitch + column_bytes(at.column);
    }

    // Where the window of a position in the box begins, and how much further a tap's cell is.
    INLINE int window_bytes(Point at) const {
        return cell_bytes({at.depth * Depths::STEP, at.row * Rows::STEP, 0}) + at.column * STEP_BYTES;
    }
    INLINE int tap_bytes(Point tap) const {
        return cell_bytes({Depths::offset(tap.depth), Rows::offset(tap.row), FOLDS ? 0 : Columns::offset(tap.column)});
    }

    static INLINE Point corner_of(const Item& item) {
        return {item.corner.depth * Depths::STEP + Depths::ORIGIN, item.corner.row * Rows::STEP + Rows::ORIGIN,
                item.corner.column * Columns::STEP + Columns::ORIGIN};
    }
    INLINE Region region_of(const Item& item) const {
        const int cells = layout.extents.columns,
                  reach = larger(Columns::offset(0), Columns::offset(Columns::TAPS - 1));
        const int columns = FOLDS ? (cells - 1) * Columns::STEP + reach + 1 : cells;
        return tensor.region(channels, corner_of(item), {layout.extents.depths, int(layout.extents.rows), columns});
    }

    // Starts the copies into one stage.
    INLINE void fetch(const Item& item, int stage_at) const {
        const Region region = region_of(item);
        if constexpr (GATHERS) {
            tensor.fetch(shared_at<T>(stage_at), source, item.n, tensor.fitted(region));
        } else {
            const Point corner = corner_of(item);
            const T* const first = tensor.pixel_in_tensor(source, item.n, channels.begin, {});
            const int teams = layout.starts.rows, rows = layout.extents.rows;
            const int step = teams * tensor.stride(ROW), shared_step = teams * layout.row_pitch;
#pragma unroll 1
            for (unsigned start = threadIdx.x; start < layout.start_count * CHUNKS; start += THREADS) {
                const int chunk = start % CHUNKS;
                const Point cell = layout.starts.point(start / CHUNKS);
                const Point at = {corner.depth + cell.depth, corner.row + cell.row, corner.column + cell.column};
                if (8 * chunk >= channels.count) continue;
                const bool has_column = tensor.has(region, DEPTH, at.depth) && tensor.has(region, COLUMN, at.column);
                const Range present = {region.along[ROW].begin - corner.row, has_column ? region.along[ROW].count : 0};
                const int line = at.depth * tensor.size(ROW) + at.row;
                const T* from =
                    first + Offset(line) * tensor.stride(ROW) + (at.column * tensor.stride(COLUMN) + 8 * chunk);
                unsigned char* to = shared_memory() + stage_at + cell_bytes(cell) + 16 * chunk;
#pragma unroll 1
                for (int row = cell.row - present.begin, end = rows - present.begin; row < end;) {
#pragma unroll
                    for (int i = 0; i < 4; ++i) {
                        if (row < end) start_copy_or_zeros(to, from, unsigned(row) < unsigned(present.count));
                        row += teams, from += step, to += shared_step;
                    }
                }
            }
        }
    }

    // Makes the cells from a stage that has arrived.
    INLINE void gather(const Item& item, int stage_at, int cells_at) const {
        const Region region = region_of(item), fetched = tensor.fitted(region);
        T* const first = tensor.corner_in(shared_at<T>(stage_at), source, item.n, fetched);
        const int channel_pitch = tensor.channel_pitch(), column_pitch = tensor.pitch(COLUMN);
        const Point corner = corner_of(item);
        const int teams = layout.starts.rows, step = teams * tensor.pitch(ROW);
        const unsigned pieces = PIECES == 1 ? 1 : unsigned(channels.count + WIDTH - 1) / WIDTH;
#pragma unroll 1
        for (unsigned start = threadIdx.x; start < pieces * layout.start_count; start += THREADS) {
            const int piece = PIECES == 1 ? 0 : start / layout.start_count;
            const Point cell = layout.starts.point(start - piece * layout.start_count);
            const int column = corner.column + cell.column * (FOLDS ? Columns::STEP : 1);
            const Point at = {corner.depth + cell.depth, corner.row + cell.row, column};
            const bool has_depth = tensor.has(region, tensor.DEPTH_OR_BATCH, at.depth);
            const int present_rows =
                has_depth && (FOLDS || tensor.has(region, COLUMN, column)) ? region.along[ROW].count : 0;
            // The block's last piece may reach past its channels. What it reads there goes to sums that are dropped.
            const T* pixel = tensor.pixel_in_shared(first, fetched, channels.begin + piece * WIDTH, at);
            Chunk* to = shared_at<Chunk>(cells_at + cell_bytes(cell)) + piece * PIECE_CHUNKS;
            unsigned values[8 * PIECE_CHUNKS] = {};
#pragma unroll 1
            for (int row = cell.row; row < int(layout.extents.rows); row += teams) {
                if (unsigned(corner.row + row - region.along[ROW].begin) < unsigned(present_rows)) {
#pragma unroll
                    for (int e = 0; e < FOLDED_TAPS * WIDTH; ++e) {
                        const int shift = FOLDS ? Columns::offset(e / WIDTH) : 0;
                        if (!FOLDS || tensor.has(region, COLUMN, column + shift))
                            values[e] = pixel[shift * column_pitch + e % WIDTH * channel_pitch].bits;
                    }
#pragma unroll
                    for (int chunk = 0; chunk < PIECE_CHUNKS; ++chunk) to[chunk] = packed(values + 8 * chunk);
                } else {
#pragma unroll
                    for (int chunk = 0; chunk < PIECE_CHUNKS; ++chunk) to[chunk] = {};
                }
                pixel += step, to += teams * (layout.row_pitch / 16);
            }
        }
    }

    static INLINE Chunk packed(const unsigned* values) {
        Chunk chunk;
#pragma unroll
        for (int i = 0; i < 4; ++i) chunk.words[i] = low_halves(values[2 * i], values[2 * i + 1]);
        return chunk;
    }
};
