// Criss-cross attention is ordinary attention within each row, and then within each column.
// This is what its passes share: gathering lines, and the logits of a block of queries.
#pragma once

#include "../core/arguments.h"
#include "../core/matmul.h"

namespace derainops::TARGET::criss_cross {

// The backward kernel's outputs are the gradients of the first four inputs, at the same indices.
namespace input {
constexpr Parameter q{0, "q"}, k{1, "k"}, v{2, "v"}, depth{3, "depth"}, grad{4, "grad"},
    result{5, "result"}, saved{6, "saved"};
}
namespace output {
constexpr Parameter result{0, "result"}, saved{1, "saved"};
}
namespace option {
constexpr int scale = 0;
}

// Rows go first: they count the pixel itself, so no softmax is ever empty.
enum Axis { columns = 2, rows = 3 };

// What the forward pass saves for each pixel. Each softmax has a maximum, and then a sum.
enum SavedStatistic { features_softmax = 0, depth_softmax = 2, excess_sum = 4 };

// A multiple of the product's tile on both sides, for every instruction set.
constexpr Index block_size = 48;

template <class T>
struct Problem {
  Image<T> q, k, v, depth;
  T scale;

  explicit Problem(const Arguments<T>& arguments)
      : q(arguments.get_input(input::q, {any_size, any_size, any_size, any_size})),
        k(arguments.get_input(input::k, q.size)),
        v(arguments.get_input(input::v, get_shape(any_size))),
        depth(arguments.get_optional_input(input::depth, get_shape(1))),
        scale(arguments.get_option(option::scale)) {}

  Shape<4> get_shape(Index channels) const { return {q.size[0], channels, q.size[2], q.size[3]}; }
  Shape<4> get_saved_shape() const { return get_shape(depth ? 5 : 2); }
};

// Neighbouring lines that are gathered together.
struct LineGroup {
  Axis axis;
  Index image, first, count;

  // As (line, position, channel).
  template <class T>
  View<T, 3> view_of(Image<T> tensor) const {
    return tensor[image].permute(4 - axis, axis - 1, 0).slice(0, first, count);
  }

  // Rows start a sum, and columns add to it.
  WriteMode get_write_mode() const { return axis == rows ? overwrite : add; }
};

// One thread's lines.
template <class T>
struct Sweep {
  Axis axis;
  Index length, line_count, group_size;
  ThreadRange range;

  Scratch<T, 3> allocate_scratch(Index channels) const {
    return Scratch<T, 3>({group_size, length, channels});
  }

  void for_each_group(auto body) const {
    const Index group_count = ceil_div(line_count, group_size);
    for (Index index = range.begin; index < range.end; ++index) {
      const Index first = index % group_count * group_size;
      body(LineGroup{axis, index / group_count, first, std::min(group_size, line_count - first)});
    }
  }

  // Calls body(line, first query, count).
  void for_each_block(LineGroup group, auto body) const {
    for (Index line = 0; line < group.count; ++line)
      for (Index first = 0; first < length; first += block_size)
        body(line, first, std::min(block_size, length - first));
  }
};

// Calls body(Sweep) on each thread for the rows, and then for the columns. `x` is the input
// whose layout and channels matter most.
template <class T>
void sweep_both_axes(Image<T> x, auto body) {
  for (Axis axis : {rows, columns}) {
    const Index length = x.size[axis], line_count = x.size[5 - axis];
    // A planar image's columns share their cache lines, so several are moved at once.
    const bool interleaved = axis == columns && x.stride[3] == 1;
    const Index group_size = interleaved ? std::min<Index>(line_count, lane_count<T>) : 1;
    const Index count = x.size[0] * ceil_div(line_count, group_size);
    run_parallel(
        count, get_thread_count(count, group_size * length * (length + 16) * (x.size[1] + 32)),
        [&](ThreadRange range) { body(Sweep<T>{axis, length, line_count, group_size, range}); });
  }
}

template <class T>
void scale_in_place(View<T, 3> x, Index channels, T factor) {
  for (Index line = 0; factor != 1 && line < x.size[0]; ++line)
    for (Index position = 0; position < x.size[1]; ++position)
      for (Index channel = 0; channel < channels; ++channel)
        (&x(line, position))[channel] *= factor;
}

// The logits of a block of queries against all the keys of their line. Queries lie across the
// lanes, so that each one's softmax needs no horizontal reduction.
template <class T>
class Logits {
 public:
  // With `depth`, the logits are the sums of both softmaxes' logits.
  Logits(const Sweep<T>& sweep, Image<T> q, Image<T> k, T scale, Image<T> depth = {})
      : q(q),
        k(k),
        depth(depth),
        scale(scale),
        width(q.size[1] + bool(depth)),
        queries(sweep.allocate_scratch(width)),
        keys(sweep.allocate_scratch(width)),
        transposed_block({width, block_size}),
        logits({sweep.length, block_size}) {
    transposed_block.clear();
  }

  void gather(LineGroup group) {
    axis = group.axis;
    copy(group.view_of(q), queries);
    copy(group.view_of(k), keys);
    scale_in_place(queries.slice(0, 0, group.count), q.size[1], scale);
    if (!depth) return;
    copy(group.view_of(depth), queries.slice(2, width - 1, 1));
    copy(group.view_of(depth), keys.slice(2, width - 1, 1));
  }

  // As (key, query).
  Matrix<T> compute_block(Index line, Index first, Index count) const {
    copy(queries[line].slice(0, first, count).transposed(), transposed_block);
    matmul(keys[line], transposed_block.slice(1, 0, count), logits);
    fill_diagonal(first, count, -infinity<T>);
    return logits.slice(1, 0, count);
  }

  // Sets each query's logit for itself in a column; the row pass has already counted it.
  void fill_diagonal(Index first, Index count, T value) const {
    for (Index query = 0; axis == columns && query < count; ++query)
      logits(first + query, query) = value;
  }

  const Image<T> q, k, depth;
  const T scale;
  const Index width;
  const Scratch<T, 3> queries, keys;

 private:
  const Scratch<T, 2> transposed_block, logits;
  Axis axis = rows;
};

// Calls body(first query, begin, end, stride) for each vector of queries in a (key, query) matrix.
template <class T>
INLINE inline void for_each_query_vector(Matrix<T> logits, auto body) {
  for (Index query = 0; query < logits.size[1]; query += lane_count<T>)
    body(query, logits.data + query, logits.data + query + logits.size[0] * logits.stride[0],
         logits.stride[0]);
}

// A block's per-pixel statistics, held as (statistic, query).
template <class T>
class Statistics {
 public:
  explicit Statistics(Image<T> tensor) : tensor(tensor), cache({tensor.size[1], block_size}) {
    cache.clear();
  }

  void select_block(LineGroup group, Index line, Index first, Index count,
                    bool load_values = true) {
    block_view = group.view_of(tensor)[line].slice(0, first, count).transposed();
    if (load_values) copy(block_view, cache);
  }

  Vec<T> get(int statistic, Index query) const { return load(&cache(statistic, query)); }
  void set(int statistic, Index query, Vec<T> x) const { store(&cache(statistic, query), x); }
  T& operator()(int statistic, Index query) const { return cache(statistic, query); }
  void store_block(WriteMode mode = overwrite) const { copy(cache, block_view, mode); }

 private:
  const Image<T> tensor;
  const Scratch<T, 2> cache;
  Matrix<T> block_view;
};

// Turns the sum of both logits into R_F ⊙ R_D, with one exponential.
template <class T>
struct JointSoftmax {
  Vec<T> maximum, reciprocal;

  JointSoftmax(const Statistics<T>& saved, Index query)
      : maximum(saved.get(features_softmax, query) + saved.get(depth_softmax, query)),
        reciprocal(
            1 / (saved.get(features_softmax + 1, query) * saved.get(depth_softmax + 1, query))) {}

  INLINE Vec<T> operator()(Vec<T> logit) const {
    // Rounding can lift a huge logit above its own maximum.
    return exp(-max_or_nan(Vec<T>{}, maximum - logit)) * reciprocal;
  }
};

}  // namespace derainops::TARGET::criss_cross
