// The two passes over the pixels: products between channels, and linear combinations of them.
#pragma once

#include "../core/matmul.h"

namespace derainops::TARGET::channel_fusion {

// A band of pixels, small enough to stay in cache as (pixel, channel).
struct Patch {
  Index image, top, rows, left, columns;

  Index get_pixel_count() const { return rows * columns; }

  template <class T>
  View<T, 3> view_of(Image<T> tensor) const {
    const View<T, 3> part =
        tensor[image].permute(1, 2, 0).slice(0, top, rows).slice(1, left, columns);
    if (part.stride[0] != columns * part.stride[1]) return part;
    return {part.data, {1, get_pixel_count(), part.size[2]}, part.stride};
  }

  // `matrix`, in the same shape as `view`.
  template <class T>
  static View<T, 3> view_matrix_as(Matrix<T> matrix, View<T, 3> view) {
    return {matrix.data, view.size, {view.size[1] * matrix.stride[0], matrix.stride[0], 1}};
  }

  template <class T>
  Matrix<T> gather(Image<T> tensor, Matrix<T> scratch) const {
    copy(view_of(tensor), view_matrix_as(scratch, view_of(tensor)));
    return scratch.slice(0, 0, get_pixel_count());
  }

  template <class T>
  void scatter(Matrix<T> matrix, Image<T> tensor) const {
    copy(view_matrix_as(matrix, view_of(tensor)), view_of(tensor));
  }
};

struct Patches {
  static constexpr Index max_pixel_count = 256;
  Index height, width, columns, rows, count_per_image, count;

  explicit Patches(Shape<4> shape)
      : height(shape[2]),
        width(shape[3]),
        columns(std::min(width, max_pixel_count)),
        rows(max_pixel_count / columns),
        count_per_image(ceil_div(height, rows) * ceil_div(width, columns)),
        count(shape[0] * count_per_image) {}

  Patch operator[](Index index) const {
    const Index patches_per_row = ceil_div(width, columns), patch_index = index % count_per_image;
    const Index top = patch_index / patches_per_row * rows,
                left = patch_index % patches_per_row * columns;
    return {index / count_per_image, top, std::min(rows, height - top), left,
            std::min(columns, width - left)};
  }

  Index get_capacity() const { return std::min(rows, height) * columns; }
};

// sums[image][i][j] = <a's channel i, b's channel j>
template <class T>
Scratch<T, 3> compute_channel_products(Image<T> a, Image<T> b) {
  const Patches patches(b.size);
  const Index thread_count =
      get_thread_count(patches.count, patches.get_capacity() * (a.size[1] + 16) * b.size[1]);
  Scratch<T, 3> sums({b.size[0], a.size[1], b.size[1]});
  // A thread that starts in the middle of an image accumulates its part of that image separately.
  const Scratch<T, 3> partial_sums({thread_count, a.size[1], b.size[1]});
  const bool is_symmetric = a.data == b.data && a.size == b.size && a.stride == b.stride;
  std::vector<Index> shared_image(thread_count, -1);
  run_parallel(patches.count, thread_count, [&](ThreadRange range) {
    const Scratch<T, 2> left({patches.get_capacity(), a.size[1]}),
        right({patches.get_capacity(), b.size[1]});
    if (range.begin % patches.count_per_image)
      shared_image[range.thread_index] = patches[range.begin].image;
    for (Index index = range.begin; index < range.end; ++index) {
      const Patch patch = patches[index];
      const Matrix<T> second = patch.gather(b, right);
      const Matrix<T> first = (is_symmetric ? second : patch.gather(a, left)).transposed();
      const Matrix<T> sum = patch.image == shared_image[range.thread_index]
                                ? partial_sums[range.thread_index]
                                : sums[patch.image];
      const WriteMode mode =
          index == range.begin || index % patches.count_per_image == 0 ? overwrite : add;
      // An image's products with itself are symmetric, so only the upper triangle is computed.
      const Index band_width = is_symmetric ? 3 * panel_width<T> : b.size[1];
      for (Index column = 0; column < b.size[1]; column += band_width)
        matmul(is_symmetric ? first.slice(0, 0, column + band_width) : first,
               second.slice(1, column, band_width), sum.slice(1, column, band_width), mode);
    }
  });
  for (Index thread = 0; thread < thread_count; ++thread)
    if (shared_image[thread] >= 0) copy(partial_sums[thread], sums[shared_image[thread]], add);
  for (Index image = 0; is_symmetric && image < b.size[0]; ++image)
    for (Index i = 0; i < b.size[1]; ++i)
      for (Index j = 0; j < i; ++j) sums(image, i, j) = sums(image, j, i);
  return sums;
}

// An image, and for each of its batch an (its channel, the result's channel) matrix.
template <class T>
struct Term {
  Image<T> image;
  View<T, 3> mixing;
};

// Fills `result` with the sum of the terms' mixed channels.
template <class T>
void mix_channels(std::vector<Term<T>> terms, Image<T> result) {
  const Patches patches(result.size);
  Index max_channels = 0;
  for (const Term<T>& term : terms) max_channels = std::max(max_channels, term.image.size[1]);
  const Index thread_count = get_thread_count(
      patches.count, patches.get_capacity() * (result.size[1] + 16) * max_channels);
  run_parallel(patches.count, thread_count, [&](ThreadRange range) {
    const Scratch<T, 2> scratch({patches.get_capacity(), max_channels}),
        mixed({patches.get_capacity(), result.size[1]});
    for (Index index = range.begin; index < range.end; ++index) {
      const Patch patch = patches[index];
      for (const Term<T>& term : terms)
        matmul(patch.gather(term.image, scratch).slice(1, 0, term.image.size[1]),
               term.mixing[patch.image], mixed, &term == &terms[0] ? overwrite : add);
      patch.scatter(mixed, result);
    }
  });
}

}  // namespace derainops::TARGET::channel_fusion
