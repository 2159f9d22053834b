// The four-direction IRNN. Each axis is split into blocks of lines that are scanned in parallel.
#pragma once

#include "../core/arguments.h"
#include "../core/copy.h"

namespace derainops::TARGET::irnn {

// The backward kernel's outputs are the gradients of the first three inputs, at the same indices.
namespace input {
constexpr Parameter x{0, "x"}, weight{1, "weight"}, bias{2, "bias"}, grad{3, "grad"};
}
namespace output {
constexpr Parameter result{0, "result"};
}

// The order of the result: up, right, down, left. Vertical scans run along axis 2.
constexpr int get_direction(int axis, bool reverse) {
  return axis == 2 ? 2 * !reverse : 1 + 2 * reverse;
}

// Some channels of some lines. Vectors hold channels if those are contiguous, or else lines.
struct Block {
  int axis;
  bool channels_in_lanes;
  Index image, first_channel, channels, first_line, line_count;

  // As (step, row, lane). `offset` picks one direction's channels.
  template <class T>
  View<T, 3> view_of(Image<T> tensor, Index offset = 0) const {
    const View<T, 3> part = tensor[image]
                                .slice(0, offset + first_channel, channels)
                                .permute(axis - 1, 4 - axis, 0)
                                .slice(1, first_line, line_count);
    return channels_in_lanes ? part : part.permute(0, 2, 1);
  }

  Index get_channel(Index row, Index lane) const {
    return first_channel + (channels_in_lanes ? lane : row);
  }
};

struct Blocks {
  Index count;
  Block first;

  template <class T>
  Blocks(Image<T> x, int axis, bool channels_last) : shape(x.size) {
    const Index line_count = x.size[5 - axis], channels = channels_last ? x.size[1] : 1;
    // Enough independent vectors to hide a step's latency; few enough to stay in cache.
    const Index preferred_line_count = channels_last ? ceil_div(axis == 2 ? 512 : 64, channels)
                                       : axis == 2   ? 512
                                                     : 64;
    first = {axis, channels_last, 0, 0, channels, 0, std::min(preferred_line_count, line_count)};
    count = x.size[0] * (x.size[1] / channels) * ceil_div(line_count, first.line_count);
  }

  Block operator[](Index index) const {
    const Index line_count = shape[5 - first.axis],
                band_count = ceil_div(line_count, first.line_count);
    const Index group_count = shape[1] / first.channels;
    Block block = first;
    block.image = index / band_count / group_count;
    block.first_channel = index / band_count % group_count;
    block.first_line = index % band_count * first.line_count;
    block.line_count = std::min(first.line_count, line_count - block.first_line);
    return block;
  }

 private:
  Shape<4> shape;
};

// A block whose lanes are contiguous: the block itself if they are, or else a scratch copy.
template <class T>
struct StagingBuffer {
  Shape<3> max_shape;
  Scratch<T, 3> scratch{};

  View<T, 3> get_scratch(Shape<3> size) {
    if (!scratch) scratch = Scratch<T, 3>(max_shape);
    return {scratch.data, size, scratch.stride};
  }

  View<T, 3> stage_output(View<T, 3> block) {
    return block.is_contiguous_along(2) ? block : get_scratch(block.size);
  }

  View<T, 3> stage_input(View<T, 3> block) {
    const View<T, 3> staged = stage_output(block);
    if (staged.data != block.data) copy(block, staged);
    return staged;
  }
};

// One direction's weight and bias for each lane of a block.
template <class T>
struct LaneParameters {
  Matrix<T> weight, bias;
  Scratch<T, 2> table;

  LaneParameters(Matrix<T> weight, Matrix<T> bias, Shape<3> block)
      : weight(weight), bias(bias), table({2, block[2]}) {}

  void load_direction(const Block& block, int direction) {
    for (Index lane = 0; lane < table.size[1]; ++lane) {
      const Index channel = block.get_channel(0, lane);
      table(0, lane) = weight(direction, channel);
      table(1, lane) = bias ? bias(direction, channel) : 0;
    }
  }
};

template <class T>
View<T, 3> orient(View<T, 3> block, bool reverse) {
  return reverse ? block.flip(0) : block;
}

template <class T>
void scan(View<T, 3> x, const T* weight, const T* bias, View<T, 3> states) {
  const auto [step_count, rows, count] = x.size;
  const Index previous_offset = -states.stride[0];
  for (Index row = 0; row < rows; ++row)
    for_each_vector<T>(count, [&](Index offset, auto width) INLINE {
      store(&states(0, row) + offset, max_or_nan(Vec<T>{}, load(&x(0, row) + offset, width)),
            width);
    });
  for (Index step = 1; step < step_count; ++step)
    for (Index row = 0; row < rows; ++row)
      for_each_vector<T>(count, [=, src = &x(step, row), dst = &states(step, row)](
                                    Index offset, auto width) INLINE {
        const Vec<T> biased = load(src + offset, width) + load(bias + offset);
        store(dst + offset,
              max_or_nan(
                  Vec<T>{},
                  load(weight + offset) * load(dst + previous_offset + offset, width) + biased),
              width);
      });
}

// Replaces each state with the gradient of its input, and sums the parameters' for each lane.
template <class T>
void scan_backward(View<T, 3> grad, const T* weight, View<T, 3> states, View<T, 3> sums) {
  const auto [step_count, rows, count] = grad.size;
  const Index next_offset = states.stride[0];
  for (Index step = step_count - 1; step >= 0; --step)
    for (Index row = 0; row < rows; ++row)
      for_each_vector<T>(count, [=, is_last_step = step == step_count - 1, src = &grad(step, row),
                                 state_ptr = &states(step, row), d_weight = &sums(0, row),
                                 d_bias = &sums(1, row)](Index offset, auto width) INLINE {
        const Vec<T> state = load(state_ptr + offset);
        Vec<T> d_state = load(src + offset, width);
        if (!is_last_step) {
          const Vec<T> d_next = load(state_ptr + next_offset + offset);
          d_state += load(weight + offset) * d_next;
          store_with_mode(add, d_weight + offset, state * d_next, FullVector{});
          store_with_mode(add, d_bias + offset, d_next, FullVector{});
        }
        store(state_ptr + offset, state <= 0 ? Vec<T>{} : d_state);
      });
}

template <class T>
struct Problem {
  Image<T> x;
  Matrix<T> weight, bias;
  Shape<4> result;

  explicit Problem(const Arguments<T>& arguments)
      : x(arguments.get_input(input::x, {any_size, any_size, any_size, any_size})),
        weight(arguments.template get_input<2>(input::weight, {4, x.size[1]})),
        bias(arguments.template get_optional_input<2>(input::bias, weight.size)),
        result{x.size[0], 4 * x.size[1], x.size[2], x.size[3]} {}

  Blocks get_blocks(int axis) const {
    return Blocks(x, axis, x.size[1] > 1 && x.stride[1] <= std::min(x.stride[2], x.stride[3]));
  }

  Index count_threads(const Blocks& blocks) const {
    return get_thread_count(blocks.count, 32 * x.size[blocks.first.axis] * blocks.first.channels *
                                              blocks.first.line_count);
  }
};

template <class T>
void forward(const Arguments<T>& arguments) {
  const Problem<T> problem(arguments);
  const Image<T> result = arguments.get_output(output::result, problem.result);
  for (int axis : {3, 2}) {
    const Blocks blocks = problem.get_blocks(axis);
    run_parallel(blocks.count, problem.count_threads(blocks), [&](ThreadRange range) {
      const Shape<3> max_shape = blocks.first.view_of(problem.x).size;
      StagingBuffer<T> inputs{max_shape}, outputs{max_shape};
      LaneParameters<T> parameters(problem.weight, problem.bias, max_shape);
      for (Index index = range.begin; index < range.end; ++index) {
        const Block block = blocks[index];
        const View<T, 3> x = inputs.stage_input(block.view_of(problem.x));
        for (bool reverse : {false, true}) {
          const int direction = get_direction(axis, reverse);
          const View<T, 3> target = block.view_of(result, direction * problem.x.size[1]);
          const View<T, 3> states = outputs.stage_output(target);
          parameters.load_direction(block, direction);
          scan(orient(x, reverse), &parameters.table(0), &parameters.table(1),
               orient(states, reverse));
          if (states.data != target.data) copy(states, target);
        }
      }
    });
  }
}

template <class T>
void backward(const Arguments<T>& arguments) {
  const Problem<T> problem(arguments);
  const Index channels = problem.x.size[1];
  const Image<T> grad = arguments.get_input(input::grad, problem.result),
                 d_x = arguments.get_gradient(input::x, problem.x.size);
  // (thread, weight or bias, direction, channel)
  const Scratch<double, 4> totals({thread_pool.thread_count, 2, 4, channels});
  totals.clear();
  for (int axis : {3, 2}) {
    const Blocks blocks = problem.get_blocks(axis);
    run_parallel(blocks.count, problem.count_threads(blocks), [&](ThreadRange range) {
      const Shape<3> max_shape = blocks.first.view_of(problem.x).size;
      StagingBuffer<T> inputs{max_shape}, grads{max_shape}, states[2] = {{max_shape}, {max_shape}};
      LaneParameters<T> parameters(problem.weight, problem.bias, max_shape);
      const Scratch<T, 3> sums({2, max_shape[1], max_shape[2]});
      for (Index index = range.begin; index < range.end; ++index) {
        const Block block = blocks[index];
        const View<T, 3> x = inputs.stage_input(block.view_of(problem.x));
        for (bool reverse : {false, true}) {
          const int direction = get_direction(axis, reverse);
          const View<T, 3> line = orient(states[reverse].get_scratch(x.size), reverse);
          parameters.load_direction(block, direction);
          scan(orient(x, reverse), &parameters.table(0), &parameters.table(1), line);
          sums.clear();
          scan_backward(
              orient(grads.stage_input(block.view_of(grad, direction * channels)), reverse),
              &parameters.table(0), line, sums);
          for (int parameter = 0; parameter < 2; ++parameter)
            for (Index row = 0; row < x.size[1]; ++row)
              for (Index lane = 0; lane < x.size[2]; ++lane)
                totals(range.thread_index, parameter, direction, block.get_channel(row, lane)) +=
                    sums(parameter, row, lane);
        }
        if (!d_x) continue;
        copy(states[1].get_scratch(x.size), states[0].get_scratch(x.size), add);
        copy(states[0].get_scratch(x.size), block.view_of(d_x), axis == 3 ? overwrite : add);
      }
    });
  }
  for (Index thread = 1; thread < thread_pool.thread_count; ++thread)
    copy(totals[thread], totals[0], add);
  for (int parameter = 0; parameter < 2; ++parameter) {
    const Matrix<T> target = arguments.template get_gradient<2>(
        parameter == 0 ? input::weight : input::bias, problem.weight.size);
    for (Index i = 0; target && i < 4 * channels; ++i)
      target(i % 4, i / 4) = totals(0, parameter, i % 4, i / 4);
  }
}

}  // namespace derainops::TARGET::irnn
