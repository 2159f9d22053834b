// The matrix product of all kernels, for operands that are already in cache.
#pragma once

#include "copy.h"

namespace derainops::TARGET {

// A tile of accumulators, a row of `b` and one element of `a` fill the 32 or 16 vector registers.
constexpr int panel_vector_count = VECTOR_BYTES == 64 ? 4 : 2;
constexpr int tile_row_count = 6;
template <class T>
constexpr int panel_width = panel_vector_count * lane_count<T>;

template <class T, int Rows, int Vectors>
void multiply_panel(Matrix<T> a, const T* b, Index b_stride, T* c, Index c_stride, WriteMode mode) {
  const auto [row_stride, depth_stride] = a.stride;
  const Index depth = a.size[1];
  for (; a.size[0] >= Rows; a.size[0] -= Rows, a.data += Rows * row_stride, c += Rows * c_stride) {
    Vec<T> accumulators[Rows][Vectors] = {};
    const T *a_ptr = a.data, *b_ptr = b;

#pragma GCC unroll 2
    for (Index k = depth; k > 0; --k, a_ptr += depth_stride, b_ptr += b_stride) {
      Vec<T> row[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) row[v] = load(b_ptr + v * lane_count<T>);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec<T> factor = broadcast(a_ptr[r * row_stride]);
        UNROLL for (int v = 0; v < Vectors; ++v) accumulators[r][v] += factor * row[v];
      }
    }
    auto store_sums = [&](WriteMode constant_mode) INLINE {
      UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int v = 0; v < Vectors; ++v)
          store_with_mode(constant_mode, c + r * c_stride + v * lane_count<T>, accumulators[r][v],
                          FullVector{});
    };
    mode == add ? store_sums(add) : store_sums(overwrite);
  }
  if constexpr (Rows > 1)
    if (a.size[0] > 0) multiply_panel<T, Rows - 1, Vectors>(a, b, b_stride, c, c_stride, mode);
}

// c = a·b, or c += a·b. `a` has any strides; `b` and `c` are rows of Scratch, which are padded to
// whole vectors. The sizes are those of `a`, and the width of `b`.
template <class T, int Vectors = panel_vector_count>
void matmul(Matrix<T> a, Matrix<T> b, Matrix<T> c, WriteMode mode = overwrite) {
  // A `depth` × `width` panel of `b` stays in the L1 cache while the rows of `a` are streamed.
  constexpr Index depth = 256, width = Vectors * lane_count<T>;
  constexpr int rows = Vectors == panel_vector_count ? tile_row_count : 8;
  Index column = 0;
  for (Index k = 0; k < a.size[1]; k += depth)
    for (column = 0; b.size[1] - column > width - lane_count<T>; column += width)
      multiply_panel<T, rows, Vectors>(a.slice(1, k, depth), &b(k, column), b.stride[0],
                                       &c(0, column), c.stride[0], k > 0 ? add : mode);
  if constexpr (Vectors > 1)
    if (column < b.size[1])
      matmul<T, Vectors - 1>(a, b.slice(1, column, width), c.slice(1, column, width), mode);
}

}  // namespace derainops::TARGET
