// Strided views, and scratch arrays.
#pragma once

#include <cstdlib>
#include <memory>
#include <new>

#include "../huge_pages.h"
#include "simd.h"

namespace derainops::TARGET {

template <std::size_t Rank>
using Shape = std::array<Index, Rank>;

template <class T, std::size_t Rank>
struct View {
  T* data = nullptr;
  Shape<Rank> size{}, stride{};

  explicit operator bool() const { return data; }

  INLINE T& operator()(auto... index) const {
    Index offset = 0, axis = 0;
    ((offset += index * stride[axis++]), ...);
    return data[offset];
  }

  // Indexes the first axis.
  INLINE View<T, Rank - 1> operator[](Index index) const {
    View<T, Rank - 1> rest{data + index * stride[0]};
    for (std::size_t axis = 1; axis < Rank; ++axis)
      rest.size[axis - 1] = size[axis], rest.stride[axis - 1] = stride[axis];
    return rest;
  }

  // Up to `count` elements of one axis.
  INLINE View slice(int axis, Index start, Index count) const {
    View part = *this;
    part.data += start * stride[axis];
    part.size[axis] = std::min(count, size[axis] - start);
    return part;
  }

  INLINE View permute(auto... axis) const { return {data, {size[axis]...}, {stride[axis]...}}; }

  INLINE View transposed() const { return permute(1, 0); }

  View flip(int axis) const {
    View flipped = *this;
    flipped.data += (size[axis] - 1) * stride[axis];
    flipped.stride[axis] *= -1;
    return flipped;
  }

  bool is_contiguous_along(int axis) const { return stride[axis] == 1 || size[axis] == 1; }
};

template <class T>
using Matrix = View<T, 2>;
// Batch, channel, row, column.
template <class T>
using Image = View<T, 4>;

// A matrix as a rank-3 view with one layer.
template <class T>
View<T, 3> unsqueeze(Matrix<T> matrix) {
  return {
      matrix.data, {1, matrix.size[0], matrix.size[1]}, {0, matrix.stride[0], matrix.stride[1]}};
}

// An uninitialised array whose rows can be read and written in whole vectors.
template <class T, std::size_t Rank>
class Scratch : public View<T, Rank> {
 public:
  Scratch() = default;

  explicit Scratch(Shape<Rank> shape) {
    this->size = shape;
    this->stride[Rank - 1] = 1;
    count = round_up(shape[Rank - 1], lane_count<T>);
    for (int axis = int(Rank) - 2; axis >= 0; --axis) {
      // Strides that are multiples of 256 bytes would cause cache set conflicts.
      if (count % (4 * cache_line_length<T>) == 0) count += cache_line_length<T>;
      this->stride[axis] = count;
      count *= shape[axis];
    }
    memory.reset(new (alignment) T[count]);
    this->data = memory.get();
    advise_huge_pages(this->data, count * sizeof(T));
  }

  void clear() const { std::fill_n(this->data, count, T(0)); }

 private:
  static constexpr std::align_val_t alignment{64};
  struct Free {
    void operator()(T* data) const { operator delete[](data, alignment); }
  };
  std::unique_ptr<T, Free> memory;
  Index count = 0;
};

}  // namespace derainops::TARGET
