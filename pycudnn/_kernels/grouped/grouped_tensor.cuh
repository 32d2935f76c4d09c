// box.cuh for a tensor of the grouped kernels, whose sizes all come with the launch.
#pragma once
#include <grouped.cuh>

template <bool ALIGNED>
struct Tensor : Box<T, CHANNELS_LAST, 0, -1, ALIGNED, 0, 0, 0, 0, 0, 0, 0, 0, CHANNELS_LAST, 0, 0, !CHANNELS_LAST> {
    // A contiguous tensor's batch lies outside its channels, even where it stands for the depth.
    static constexpr bool SWAPPED = BATCH_IS_DEPTH && !CHANNELS_LAST;
    static constexpr int CHANNEL_AXIS = SWAPPED ? DEPTH : CHANNEL, DEPTH_OR_BATCH = SWAPPED ? CHANNEL : DEPTH;

    INLINE Tensor(const Cut& cut, const BoxLayout& of_box) {
        this->batch = cut.images, this->width = of_box.sizes[COLUMN], this->layout = &of_box;
    }

    INLINE int channel_pitch() const { return CHANNELS_LAST ? 1 : this->layout->pitches[CHANNEL_AXIS]; }

    INLINE Range clipped(int axis, int begin, int count) const {
        const int size = this->size(axis), first = clamp(begin, 0, size);
        return {first, clamp(begin + count, 0, size) - first};
    }

    // What the tensor has of a box.
    INLINE Region region(Range channels, Point corner, Point extents) const {
        const Range depths = clipped(DEPTH_OR_BATCH, corner.depth, extents.depth);
        return {{SWAPPED ? depths : channels, SWAPPED ? channels : depths, clipped(ROW, corner.row, extents.row),
                 clipped(COLUMN, corner.column, extents.column)}};
    }

    static INLINE bool has(const Region& region, int axis, int at) {
        return unsigned(at - region.along[axis].begin) < unsigned(region.along[axis].count);
    }
    static INLINE bool has(const Region& region, Point at) {
        return has(region, DEPTH_OR_BATCH, at.depth) && has(region, ROW, at.row) && has(region, COLUMN, at.column);
    }

    template <class E>
    INLINE E* pixel_in_tensor(E* tensor, int n, int channel, Point at) const {
        return this->in_tensor(tensor, n, SWAPPED ? at.depth : channel, SWAPPED ? channel : at.depth, at.row,
                               at.column);
    }
    INLINE T* pixel_in_shared(T* first, const Region& region, int channel, Point at) const {
        return this->in_shared(first, region, SWAPPED ? at.depth : channel, SWAPPED ? channel : at.depth, at.row,
                               at.column);
    }
};
