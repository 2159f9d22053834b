// 1×1 convolution, which is one matrix product. It has the interface of WinogradMethod.
#pragma once

#include "conv2d_winograd.h"

namespace derainops::TARGET::conv2d {

template <class T>
struct PointwiseMethod {
  static void convolve(Image<T> x, Image<T> weight, View<T, 1> bias, Image<T> residual,
                       T lower_bound, Geometry, Image<T> result) {
    const Index out_channels = result.size[1];
    const Scratch<T, 2> filters({x.size[1], out_channels});
    copy(view_as_matrix(weight), filters);
    const Index rows = x.size[0] * x.size[2];
    run_parallel(rows, count_threads(x, out_channels), [&](ThreadRange range) {
      const Scratch<T, 2> products({segment_length, out_channels});
      const Epilogue<T> epilogue(bias, lower_bound, out_channels);
      for_each_segment(range, x, [&](auto get_segment) {
        const Matrix<T> target = get_segment(result), residual_segment = get_segment(residual);
        matmul(get_segment(x), filters, products);
        for (Index i = 0; i < target.size[0]; ++i)
          for_each_vector<T>(
              out_channels,
              [store_result = epilogue.get_writer(), src = &products(i), dst = &target(i),
               residual_ptr = residual ? &residual_segment(i) : epilogue.get_zero_row()](
                  Index offset, auto width)
                  INLINE { store_result(dst, residual_ptr, offset, load(src + offset), width); });
      });
    });
  }

  static void compute_weight_gradient(Image<T> x, Image<T> grad, Geometry, Image<T> d_weight) {
    const Index out_channels = grad.size[1], thread_count = count_threads(x, out_channels);
    const Scratch<T, 3> sums({thread_count, x.size[1], out_channels});
    sums.clear();
    run_parallel(x.size[0] * x.size[2], thread_count, [&](ThreadRange range) {
      const Scratch<T, 2> grads({segment_length, out_channels});
      for_each_segment(range, x, [&](auto get_segment) {
        copy(get_segment(grad), grads);
        matmul(get_segment(x).transposed(), grads, sums[range.thread_index], add);
      });
    });
    for (Index thread = 0; thread < thread_count; ++thread)
      copy(sums[thread], view_as_matrix(d_weight), thread ? add : overwrite);
  }

 private:
  static constexpr Index segment_length = 16 * tile_row_count;

  static Matrix<T> view_as_matrix(Image<T> weight) { return weight.permute(2, 3, 1, 0)[0][0]; }

  static Index count_threads(Image<T> x, Index out_channels) {
    return get_thread_count(x.size[0] * x.size[2],
                            x.size[3] * (x.size[1] + 8) * (out_channels + 8));
  }

  // Calls body(get_segment) for each row segment; get_segment(image) is (pixel, channel).
  static void for_each_segment(ThreadRange rows, Image<T> x, auto body) {
    for (Index row = rows.begin; row < rows.end; ++row)
      for (Index left = 0; left < x.size[3]; left += segment_length)
        body([&](Image<T> image) {
          return image.permute(0, 2, 3, 1)[row / x.size[2]][row % x.size[2]].slice(0, left,
                                                                                   segment_length);
        });
  }
};

}  // namespace derainops::TARGET::conv2d
