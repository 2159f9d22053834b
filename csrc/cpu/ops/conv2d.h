// Stride-1 1×1, 3×3 and 5×5 convolution, with a bias, a residual and a ReLU.
#pragma once

#include "../core/arguments.h"
#include "conv2d_pointwise.h"
#include "conv2d_winograd.h"

namespace derainops::TARGET::conv2d {

// The backward kernel's outputs are the gradients of the first four inputs, at the same indices.
namespace input {
constexpr Parameter x{0, "x"}, weight{1, "weight"}, bias{2, "bias"}, residual{3, "residual"},
    grad{4, "grad"}, result{5, "result"};
}
namespace output {
constexpr Parameter result{0, "result"};
}
namespace option {
constexpr int padding = 0, dilation = 2, relu = 4;
}

// Calls body with the method that needs the fewest products for this result.
template <class T>
void with_best_method(Index kernel_size, Shape<4> result, Shape<2> dilation, auto body) {
  if (kernel_size == 1) return body(PointwiseMethod<T>{});
  if (kernel_size == 5) return body(WinogradMethod<T, 4, 5>{});
  auto estimate_cost = [&](Index tile_size) {
    // Transforming the filters takes about as long as this many tiles.
    constexpr Index filter_cost = 32;
    return (Tiling(result, dilation, tile_size).get_count() + filter_cost) * (tile_size + 2) *
           (tile_size + 2);
  };
  // The larger tile's transforms cost more, so it has to save a tenth.
  10 * estimate_cost(6) < 9 * estimate_cost(4) ? body(WinogradMethod<T, 6, 3>{})
                                               : body(WinogradMethod<T, 4, 3>{});
}

template <class T>
void convolve(Image<T> x, Image<T> weight, View<T, 1> bias, Image<T> residual, bool relu,
              Geometry geometry, Image<T> result) {
  const auto staged_residual = ChannelsLastImage<T>::stage_input(residual);
  const ChannelsLastImage<T> target(result);
  with_best_method<T>(weight.size[2], result.size, geometry.dilation, [&](auto method) {
    method.convolve(x, weight, bias, staged_residual, relu ? 0 : -infinity<T>, geometry, target);
  });
  target.flush();
}

template <class T>
struct Problem {
  Image<T> x, weight;
  Geometry geometry;
  bool relu;
  Shape<4> result;

  explicit Problem(const Arguments<T>& arguments)
      : x(arguments.get_input(input::x, {any_size, any_size, any_size, any_size})),
        weight(arguments.get_input(input::weight, {any_size, x.size[1], any_size, any_size})),
        relu(arguments.get_option(option::relu)),
        result{x.size[0], weight.size[0]} {
    const Index kernel_size = weight.size[2];
    arguments.check(kernel_size == weight.size[3] && kernel_size % 2 && kernel_size <= 5,
                    "kernel size is ", kernel_size, "x", weight.size[3],
                    ", expected 1x1, 3x3 or 5x5");
    for (int axis = 0; axis < 2; ++axis) {
      const Index padding = geometry.padding[axis] = arguments.get_option(option::padding + axis);
      const Index dilation = geometry.dilation[axis] =
          arguments.get_option(option::dilation + axis);
      arguments.check(dilation > 0, "dilation is ", dilation, ", expected at least 1");
      arguments.check(kernel_size > 1 || padding == 0, "padding is ", padding,
                      ", expected 0 for a 1x1 kernel");
      result[2 + axis] = x.size[2 + axis] + 2 * padding - dilation * (kernel_size - 1);
    }
  }
};

template <class T>
void forward(const Arguments<T>& arguments) {
  const auto [x, weight, geometry, relu, shape] = Problem<T>(arguments);
  convolve<T>(ChannelsLastImage<T>::stage_input(x), weight,
              arguments.template get_optional_input<1>(input::bias, {shape[1]}),
              arguments.get_optional_input(input::residual, shape), relu, geometry,
              arguments.get_output(output::result, shape));
}

// Sums `grad` over the pixels. With a `result`, first applies its ReLU's mask, into `masked_grad`.
template <class T>
void mask_and_sum_gradient(Image<T> grad, Image<T> result, Image<T> masked_grad,
                           View<T, 1> d_bias) {
  const Index channels = grad.size[1], height = grad.size[2], width = grad.size[3];
  const Index row_count = grad.size[0] * height,
              thread_count = get_thread_count(row_count, 16 * width * channels);
  std::vector<double> sums(thread_count * channels);
  run_parallel(row_count, thread_count, [&](ThreadRange range) {
    const Scratch<T, 1> row_sum({channels});
    for (Index row = range.begin; row < range.end; ++row) {
      row_sum.clear();
      for (Index n = row / height, y = row % height, x = 0; x < width; ++x)
        for_each_vector<T>(channels, [src = &grad(n, 0, y, x), result_ptr = &result(n, 0, y, x),
                                      dst = &masked_grad(n, 0, y, x), total = row_sum.data](
                                         Index offset, auto vector_width) INLINE {
          Vec<T> g = load(src + offset, vector_width);
          if (result_ptr)
            store(dst + offset, g = load(result_ptr + offset, vector_width) <= 0 ? Vec<T>{} : g,
                  vector_width);
          store_with_mode(add, total + offset, g, FullVector{});
        });
      for (Index c = 0; c < channels; ++c) sums[range.thread_index * channels + c] += row_sum(c);
    }
  });
  for (Index c = 0; d_bias && c < channels; ++c) {
    for (Index thread = 1; thread < thread_count; ++thread) sums[c] += sums[thread * channels + c];
    d_bias(c) = sums[c];
  }
}

template <class T>
void backward(const Arguments<T>& arguments) {
  const Problem<T> problem(arguments);
  const Image<T> weight = problem.weight;
  const Geometry geometry = problem.geometry;
  const Shape<4> shape = problem.result;
  const Image<T> d_x = arguments.get_gradient(input::x, problem.x.size),
                 d_weight = arguments.get_gradient(input::weight, weight.size);
  const View<T, 1> d_bias = arguments.template get_gradient<1>(input::bias, {shape[1]});
  const Image<T> d_residual = arguments.get_gradient(input::residual, shape);

  const auto staged_grad =
      ChannelsLastImage<T>::stage_input(arguments.get_input(input::grad, shape));
  Image<T> grad = staged_grad;
  Scratch<T, 4> masked_grad;
  if (problem.relu) {
    masked_grad = Scratch<T, 4>(grad.permute(0, 2, 3, 1).size);
    grad = masked_grad.permute(0, 3, 1, 2);
    mask_and_sum_gradient<T>(
        staged_grad, ChannelsLastImage<T>::stage_input(arguments.get_input(input::result, shape)),
        grad, d_bias);
  } else if (d_bias) {
    mask_and_sum_gradient<T>(grad, {}, {}, d_bias);
  }
  if (d_residual) copy(grad, d_residual);
  if (d_x) {
    Geometry reversed = geometry;
    for (int axis = 0; axis < 2; ++axis)
      reversed.padding[axis] =
          geometry.dilation[axis] * (weight.size[2] - 1) - geometry.padding[axis];
    convolve<T>(grad, weight.permute(1, 0, 2, 3).flip(2).flip(3), {}, {}, false, reversed, d_x);
  }
  if (d_weight)
    with_best_method<T>(weight.size[2], shape, geometry.dilation, [&](auto method) {
      method.compute_weight_gradient(ChannelsLastImage<T>::stage_input(problem.x), grad, geometry,
                                     d_weight);
    });
}

}  // namespace derainops::TARGET::conv2d
