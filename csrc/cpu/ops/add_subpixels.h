// base + pixel_shuffle(cells, 2), cropped, with an optional last channel of gains on base - 1.
#pragma once

#include "../core/arguments.h"
#include "../core/threads.h"

namespace derainops::TARGET::add_subpixels {

// The backward kernel's outputs are the gradients of the first two inputs, at the same indices.
namespace input {
constexpr Parameter base{0, "base"}, cells{1, "cells"}, grad{2, "grad"};
}
namespace output {
constexpr Parameter result{0, "result"};
}

template <class T>
struct Problem {
  Image<T> base, cells;
  bool has_gain;

  explicit Problem(const Arguments<T>& arguments)
      : base(arguments.get_input(input::base, {any_size, any_size, any_size, any_size})),
        cells(arguments.get_input(input::cells, {base.size[0], any_size, any_size, any_size})),
        has_gain(cells.size[1] == 4 * base.size[1] + 4) {
    arguments.check(has_gain || cells.size[1] == 4 * base.size[1], "cells has ", cells.size[1],
                    " channels, expected ", 4 * base.size[1], " or ", 4 * base.size[1] + 4);
    arguments.check(2 * cells.size[2] >= base.size[2] && 2 * cells.size[3] >= base.size[3],
                    "cells is ", cells.size[2], "x", cells.size[3], ", expected at least half of ",
                    base.size[2], "x", base.size[3]);
  }

  // Calls body(image, y) for each of the first `height` rows of every image.
  void for_each_row(Index height, auto body) const {
    parallel_for_each(base.size[0] * height, 16 * base.size[1] * base.size[3],
                      [&](Index row) { body(row / height, row % height); });
  }
};

// The shuffled channels of pixel (y, x), which lie four channels apart in `cells`.
template <class T>
INLINE inline View<T, 1> get_subpixel(const Image<T>& cells, Index image, Index y, Index x) {
  return {&cells(image, (y & 1) * 2 + (x & 1), y >> 1, x >> 1), {}, {4 * cells.stride[1]}};
}

template <class T>
void forward(const Arguments<T>& arguments) {
  const Problem<T> problem(arguments);
  const Image<T> result = arguments.get_output(output::result, problem.base.size);
  problem.for_each_row(result.size[2], [&](Index n, Index y) {
    const auto [base, cells, has_gain] = problem;
    const Index channels = base.size[1];
    for (Index x = 0; x < base.size[3]; ++x) {
      const View<T, 1> change = get_subpixel(cells, n, y, x);
      for (Index c = 0; c < channels; ++c) {
        const T value = base(n, c, y, x), sum = value + change(c);
        result(n, c, y, x) = has_gain ? sum + change(channels) * (value - 1) : sum;
      }
    }
  });
}

template <class T>
void backward(const Arguments<T>& arguments) {
  const Problem<T> problem(arguments);
  const Image<T> grad = arguments.get_input(input::grad, problem.base.size),
                 d_base = arguments.get_gradient(input::base, problem.base.size),
                 d_cells = arguments.get_gradient(input::cells, problem.cells.size);
  problem.for_each_row(2 * problem.cells.size[2], [&](Index n, Index y) {
    const auto [base, cells, has_gain] = problem;
    const Index channels = base.size[1];
    for (Index x = 0; x < 2 * cells.size[3]; ++x) {
      const bool is_cropped = y >= base.size[2] || x >= base.size[3];
      const T gain = has_gain ? get_subpixel(cells, n, y, x)(channels) : 0;
      const View<T, 1> d_change = get_subpixel(d_cells, n, y, x);
      T d_gain = 0;
      for (Index c = 0; c < channels; ++c) {
        const T g = is_cropped ? 0 : grad(n, c, y, x);
        if (d_cells) d_change(c) = g;
        if (is_cropped) continue;
        if (d_base) d_base(n, c, y, x) = g * (1 + gain);
        if (has_gain) d_gain += g * (base(n, c, y, x) - 1);
      }
      if (d_cells && has_gain) d_change(channels) = d_gain;
    }
  });
}

}  // namespace derainops::TARGET::add_subpixels
