// Copies between any two layouts.
#pragma once

#include "threads.h"
#include "view.h"

namespace derainops::TARGET {

enum WriteMode : bool { overwrite, add };

template <class T>
INLINE inline void store_with_mode(WriteMode mode, T* dst, Vec<T> x, auto width) {
  store(dst, mode == add ? load(dst, width) + x : x, width);
}

// `src` is contiguous along axis 0, and `dst` along axis 2.
template <WriteMode mode, class T>
void copy_transposing(View<T, 3> src, View<T, 3> dst) {
  constexpr int tile_size = lane_count<T>;
  const auto [rows, layers, columns] = dst.size;
  const Index src_stride = src.stride[2], dst_stride = dst.stride[0];
  auto copy_tile = [&](Index row, Index layer, Index column) INLINE {
    const T* src_ptr = &src(row, layer, column);
    T* dst_ptr = &dst(row, layer, column);
    if (row + tile_size <= rows && column + tile_size <= columns) {
      Vec<T> tile[tile_size];
      UNROLL for (int i = 0; i < tile_size; ++i) tile[i] = load(src_ptr + i * src_stride);
      transpose<T>(tile);
      UNROLL for (int i = 0; i < tile_size; ++i)
          store_with_mode(mode, dst_ptr + i * dst_stride, tile[i], FullVector{});
      return;
    }
    for (Index i = 0; i < std::min<Index>(tile_size, rows - row); ++i)
      for (Index j = 0; j < std::min<Index>(tile_size, columns - column); ++j)
        dst_ptr[i * dst_stride + j] =
            src_ptr[j * src_stride + i] + (mode ? dst_ptr[i * dst_stride + j] : 0);
  };
  // The view with the longer stride is the one outside the cache, so traverse it in order.
  if (std::abs(src_stride) >= std::abs(dst_stride)) {
    for (Index column = 0; column < columns; column += tile_size)
      for (Index layer = 0; layer < layers; ++layer)
        for (Index row = 0; row < rows; row += tile_size) copy_tile(row, layer, column);
  } else {
    for (Index row = 0; row < rows; row += tile_size)
      for (Index layer = 0; layer < layers; ++layer)
        for (Index column = 0; column < columns; column += tile_size) copy_tile(row, layer, column);
  }
}

template <WriteMode mode, class T>
void copy_with_mode(View<T, 3> src, View<T, 3> dst) {
  auto find_contiguous_axis = [](const View<T, 3>& view) {
    for (int axis = 2; axis >= 0; --axis)
      if (view.stride[axis] == 1 && view.size[axis] > 1) return axis;
    return -1;
  };
  const int src_axis = find_contiguous_axis(src), dst_axis = find_contiguous_axis(dst);
  if (src_axis >= 0 && dst_axis >= 0 && src_axis != dst_axis) {
    const int other_axis = 3 - src_axis - dst_axis;
    return copy_transposing<mode>(src.permute(src_axis, other_axis, dst_axis),
                                  dst.permute(src_axis, other_axis, dst_axis));
  }
  const int inner = dst_axis >= 0 ? dst_axis : src_axis >= 0 ? src_axis : dst.size[2] > 1 ? 2 : 1;
  const int outer = inner == 0, middle = 3 - inner - outer;
  src = src.permute(outer, middle, inner), dst = dst.permute(outer, middle, inner);
  for (Index i = 0; i < dst.size[0]; ++i)
    for (Index j = 0; j < dst.size[1]; ++j) {
      const T* src_ptr = &src(i, j);
      T* dst_ptr = &dst(i, j);
      if (src_axis == inner && dst_axis == inner) {
        for_each_vector<T>(dst.size[2], [&](Index offset, auto width) INLINE {
          store_with_mode(mode, dst_ptr + offset, load(src_ptr + offset, width), width);
        });
      } else {
        for (Index k = 0; k < dst.size[2]; ++k)
          dst_ptr[k * dst.stride[2]] =
              src_ptr[k * src.stride[2]] + (mode ? dst_ptr[k * dst.stride[2]] : 0);
      }
    }
}

// Copies the intersection of the two shapes.
template <class T>
void copy(View<T, 3> src, View<T, 3> dst, WriteMode mode = overwrite) {
  for (int axis = 0; axis < 3; ++axis)
    src.size[axis] = dst.size[axis] = std::min(src.size[axis], dst.size[axis]);
  mode == add ? copy_with_mode<add>(src, dst) : copy_with_mode<overwrite>(src, dst);
}

template <class T>
void copy(Matrix<T> src, Matrix<T> dst, WriteMode mode = overwrite) {
  copy(unsqueeze(src), unsqueeze(dst), mode);
}

// Copies whole images on all threads.
template <class T>
void copy(Image<T> src, Image<T> dst) {
  constexpr Index band_height = 8;
  const Index band_count = ceil_div(dst.size[2], band_height);
  parallel_for_each(
      dst.size[0] * band_count, 16 * band_height * dst.size[1] * dst.size[3], [&](Index item) {
        const Index image = item / band_count, top = item % band_count * band_height;
        copy(src[image].slice(1, top, band_height), dst[image].slice(1, top, band_height));
      });
}

// An image whose channels are contiguous: the given one if they are, or else a scratch copy.
template <class T>
class ChannelsLastImage : public Image<T> {
 public:
  static ChannelsLastImage stage_input(Image<T> image) {
    ChannelsLastImage staged(image);
    if (staged.scratch) copy<T>(image, staged);
    return staged;
  }

  // For an output; flush() then fills the given image.
  explicit ChannelsLastImage(Image<T> image) : Image<T>(image), original(image) {
    if (!image || image.is_contiguous_along(1)) return;
    scratch = Scratch<T, 4>(image.permute(0, 2, 3, 1).size);
    static_cast<Image<T>&>(*this) = scratch.permute(0, 3, 1, 2);
  }

  void flush() const {
    if (scratch) copy<T>(*this, original);
  }

 private:
  Image<T> original;
  Scratch<T, 4> scratch;
};

}  // namespace derainops::TARGET
