// Convolution as one small matrix product for each point of a Winograd tile.
#pragma once

#include "../core/matmul.h"
#include "winograd_transforms.h"

namespace derainops::TARGET::conv2d {

struct Geometry {
  Shape<2> padding, dilation;
};

struct Tile {
  Index image, top, left;
};

// Covers the result with square tiles. A tile's pixels lie a dilation apart.
class Tiling {
 public:
  Tiling(Shape<4> result, Shape<2> dilation, Index tile_size) : batch_size(result[0]) {
    for (int axis = 0; axis < 2; ++axis)
      for (Index start = 0; start < result[2 + axis]; ++start)
        if (start % (tile_size * dilation[axis]) < dilation[axis]) starts[axis].push_back(start);
  }

  Index get_count() const { return batch_size * starts[0].size() * starts[1].size(); }

  Tile operator[](Index index) const {
    const Index rows = starts[0].size(), columns = starts[1].size(), row = index / columns;
    return {row / rows, starts[0][row % rows], starts[1][index % columns]};
  }

 private:
  Index batch_size;
  std::vector<Index> starts[2];
};

// The addresses of a tile's pixels in a channels-last image.
template <class T, int TileSize>
class TilePixels {
 public:
  INLINE TilePixels(const Image<T>& image, Tile tile, Shape<2> dilation, Shape<2> padding = {})
      : origin(image.data + tile.image * image.stride[0]) {
    const Index corner[2] = {tile.top - padding[0], tile.left - padding[1]};
    UNROLL for (int axis = 0; axis < 2; ++axis) UNROLL for (int i = 0; i < TileSize; ++i) {
      const Index position = corner[axis] + i * dilation[axis];
      offsets[axis][i] = position >= 0 && position < image.size[2 + axis]
                             ? position * image.stride[2 + axis]
                             : out_of_bounds;
    }
  }

  INLINE T* get_pixel(int row, int column, T* fallback) const {
    const Index offset = offsets[0][row] + offsets[1][column];
    return offset < 0 ? fallback : origin + offset;
  }

 private:
  static constexpr Index out_of_bounds = -(Index(1) << 60);
  T* origin;
  Index offsets[2][TileSize];
};

// Computes max(sum + bias + residual, lower_bound).
template <class T>
class Epilogue {
 public:
  Epilogue(View<T, 1> bias, T lower_bound, Index channels)
      : lower_bound(lower_bound), rows({3, channels}) {
    rows.clear();
    for (Index channel = 0; channel < bias.size[0]; ++channel) rows(1, channel) = bias(channel);
  }

  // Substitutes for a pixel that is out of bounds: one to read, and one to write.
  T* get_zero_row() const { return &rows(0); }
  T* get_discard_row() const { return &rows(2); }

  INLINE auto get_writer() const {
    return [bias = &rows(1), lower_bound = broadcast(lower_bound)](
               T* dst, const T* residual_ptr, Index offset, Vec<T> sum, auto width) INLINE {
      store(
          dst + offset,
          max_or_nan(lower_bound, sum + (load(bias + offset) + load(residual_ptr + offset, width))),
          width);
    };
  }

 private:
  const T lower_bound;
  const Scratch<T, 2> rows;
};

// Winograd's F(TileSize × TileSize, KernelSize × KernelSize), on channels-last images.
template <class T, int TileSize, int KernelSize>
struct WinogradMethod {
  static constexpr int size = TileSize + KernelSize - 1, point_count = size * size;
  using Method = Winograd<T, size>;
  using InputTransform = typename Method::InputTransform;
  using OutputTransform = typename Method::template Interpolate<TileSize>;
  using GradientTransform = typename Method::template Evaluate<TileSize>;
  using FilterGradientTransform = typename Method::template Interpolate<KernelSize, true>;
  using FilterTransform = typename Method::template Evaluate<KernelSize, true>;

  // result = max(conv(x, weight) + bias + residual, lower_bound)
  static void convolve(Image<T> x, Image<T> weight, View<T, 1> bias, Image<T> residual,
                       T lower_bound, Geometry geometry, Image<T> result) {
    const Index in_channels = x.size[1], out_channels = result.size[1],
                max_channels = std::max(in_channels, out_channels);
    const Scratch<T, 4> filters = transform_filters(weight);
    const Tiling tiling(result.size, geometry.dilation, TileSize);
    const Index thread_count =
        get_thread_count(tiling.get_count(), point_count * in_channels * out_channels);
    run_parallel(tiling.get_count(), thread_count, [&](ThreadRange range) {
      // Every block reads all the filters, which exceed the L2 cache.
      const Index block_size = std::min<Index>(8 * tile_row_count, range.end - range.begin);
      // Each point's product overwrites the previous point's samples, which halves the footprint.
      const Scratch<T, 3> workspace({point_count + 1, block_size, max_channels});
      const View<T, 3> samples = workspace.slice(0, 1, point_count).slice(2, 0, in_channels);
      const Epilogue<T> epilogue(bias, lower_bound, max_channels);
      for (Index first = range.begin; first < range.end; first += block_size) {
        const Index count = std::min(block_size, range.end - first);
        for (Index t = 0; t < count; ++t)
          transform_input<InputTransform>(x, tiling[first + t], geometry, epilogue.get_zero_row(),
                                          samples.slice(1, t, 1));
        for (int point = 0; point < point_count; ++point)
          for (Index panel = 0, column = 0; column < out_channels;
               ++panel, column += panel_width<T>)
            matmul(samples[point].slice(0, 0, count),
                   filters[point][panel].slice(1, 0, out_channels - column),
                   workspace[point].slice(1, column, panel_width<T>));
        for (Index t = 0; t < count; ++t)
          transform_output(workspace.slice(1, t, 1), epilogue, residual, tiling[first + t],
                           geometry, result);
      }
    });
  }

  static void compute_weight_gradient(Image<T> x, Image<T> grad, Geometry geometry,
                                      Image<T> d_weight) {
    const Index in_channels = x.size[1], out_channels = grad.size[1];
    const Tiling tiling(grad.size, geometry.dilation, TileSize);
    const Index thread_count =
        get_thread_count(tiling.get_count(), point_count * in_channels * out_channels);
    const Scratch<T, 4> sums({thread_count, point_count, in_channels, out_channels});
    run_parallel(tiling.get_count(), thread_count, [&](ThreadRange range) {
      // Here the tiles are the products' depth, which has to be long to amortise updating the sums.
      const Index block_size = std::min<Index>(64, range.end - range.begin);
      const Scratch<T, 3> samples({point_count, block_size, in_channels}),
          grads({point_count, block_size, out_channels});
      const Scratch<T, 1> zeros({std::max(in_channels, out_channels)});
      zeros.clear();
      for (Index first = range.begin; first < range.end; first += block_size) {
        const Index count = std::min(block_size, range.end - first);
        for (Index t = 0; t < count; ++t) {
          const Tile tile = tiling[first + t];
          transform_input<InputTransform>(x, tile, geometry, zeros.data, samples.slice(1, t, 1));
          transform_input<GradientTransform>(grad, tile, {{}, geometry.dilation}, zeros.data,
                                             grads.slice(1, t, 1));
        }
        for (int point = 0; point < point_count; ++point)
          matmul(samples[point].slice(0, 0, count).transposed(), grads[point],
                 sums[range.thread_index][point], first == range.begin ? overwrite : add);
      }
    });
    for_each_input_group(d_weight, [&](Index first, Image<T> group, Image<T> scratch) {
      const View<T, 3> total = sums[0].slice(1, first, group.size[2]);
      for (Index thread = 1; thread < thread_count; ++thread)
        copy(sums[thread].slice(1, first, group.size[2]), total, add);
      for (Index input = 0; input < group.size[2]; ++input)
        transform_tile<T, FilterGradientTransform>(
            out_channels,
            [&](int row, int column) INLINE { return &total(row * size + column, input); },
            [&](int row) INLINE {
              return [&, row](int column, Index offset, Vec<T> y, auto)
                         INLINE { store(&scratch(row, column, input) + offset, y); };
            });
      for (int row = 0; row < KernelSize; ++row) copy(scratch[row], group[row]);
    });
  }

 private:
  // The usual offset of the next tile. Tiles touch too many short runs of memory for the hardware
  // prefetcher, so each prefetches the next one's.
  static Index get_prefetch_distance(const Image<T>& image, Geometry geometry) {
    return (geometry.dilation[1] == 1 ? TileSize : 1) * image.stride[3];
  }

  // Transforms one tile of `image` into `target`, which is (point, 1, channel).
  template <class Transform>
  static void transform_input(const Image<T>& image, Tile tile, Geometry geometry, T* zeros,
                              View<T, 3> target) {
    const TilePixels<T, Transform::input_size> pixels(image, tile, geometry.dilation,
                                                      geometry.padding);
    transform_tile<T, Transform>(
        image.size[1],
        [&](int row, int column) INLINE { return pixels.get_pixel(row, column, zeros); },
        [&](int row) INLINE {
          return [dst = &target(row * size), stride = target.stride[0]](int column, Index offset,
                                                                        Vec<T> y, auto)
                     INLINE { store(dst + column * stride + offset, y); };
        },
        get_prefetch_distance(image, geometry));
  }

  // Transforms `products`, which is (point, 1, channel), into one tile of `result`.
  static void transform_output(View<T, 3> products, const Epilogue<T>& epilogue,
                               const Image<T>& residual, Tile tile, Geometry geometry,
                               const Image<T>& result) {
    const TilePixels<T, TileSize> target(result, tile, geometry.dilation),
        residual_pixels(residual, tile, geometry.dilation);
    const Index prefetch_distance = get_prefetch_distance(result, geometry);
    auto get_source = [=](int row, int column) INLINE { return &products(row * size + column); };
    transform_tile<T, OutputTransform>(result.size[1], get_source, [&](int row) INLINE {
      std::array<T*, TileSize> dst, residual_ptr;
      UNROLL for (int column = 0; column < TileSize; ++column) {
        dst[column] = target.get_pixel(row, column, epilogue.get_discard_row());
        residual_ptr[column] = residual_pixels.get_pixel(row, column, epilogue.get_zero_row());
      }
      return [=, store_result = epilogue.get_writer()](int column, Index offset, Vec<T> y,
                                                       auto width) INLINE {
        if (offset % cache_line_length<T> == 0) {
          __builtin_prefetch(dst[column] + offset + prefetch_distance);
          __builtin_prefetch(residual_ptr[column] + offset + prefetch_distance);
        }
        store_result(dst[column], residual_ptr[column], offset, y, width);
      };
    });
  }

  // Calls body(first input, its group of `weight`, scratch like it), as (row, column, in, out).
  static void for_each_input_group(Image<T> weight, auto body) {
    constexpr Index group = cache_line_length<T>;
    const Index out_channels = weight.size[0], groups = ceil_div(weight.size[1], group);
    run_parallel(groups, get_thread_count(groups, 16 * point_count * group * out_channels),
                 [&](ThreadRange range) {
                   const Scratch<T, 4> scratch({KernelSize, KernelSize, group, out_channels});
                   for (Index first = range.begin * group; first < range.end * group;
                        first += group)
                     body(first, weight.permute(2, 3, 1, 0).slice(2, first, group), scratch);
                 });
  }

  // As (point, panel, input, output within the panel), the order in which products read them.
  static Scratch<T, 4> transform_filters(Image<T> weight) {
    constexpr Index width = panel_width<T>;
    const Index out_channels = weight.size[0];
    Scratch<T, 4> filters({point_count, ceil_div(out_channels, width), weight.size[1], width});
    for_each_input_group(weight, [&](Index first, Image<T> group, Image<T> scratch) {
      for (int row = 0; row < KernelSize; ++row) copy(group[row], scratch[row]);
      for (Index input = 0; input < group.size[2]; ++input)
        transform_tile<T, FilterTransform>(
            out_channels, [&](int row, int column) INLINE { return &scratch(row, column, input); },
            [&](int row) INLINE {
              return [&, row](int column, Index offset, Vec<T> y, auto) INLINE {
                store(&filters(row * size + column, offset / width, first + input) + offset % width,
                      y);
              };
            });
    });
    return filters;
  }
};

}  // namespace derainops::TARGET::conv2d
