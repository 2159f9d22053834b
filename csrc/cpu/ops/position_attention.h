// Attention of each pixel to all pixels, in blocks merged by an online softmax. Unlike torch's CPU
// kernel, it allows q and k to have fewer channels than v.
#pragma once

#include "../core/arguments.h"
#include "../core/matmul.h"

namespace derainops::TARGET::position_attention {

// The backward kernel's outputs are the gradients of the first three inputs, at the same indices.
namespace input {
constexpr Parameter q{0, "q"}, k{1, "k"}, v{2, "v"}, grad{3, "grad"}, result{4, "result"},
    saved{5, "saved"};
}
namespace output {
constexpr Parameter result{0, "result"}, saved{1, "saved"};
}

// What the forward pass saves for each query.
enum SavedStatistic { softmax_maximum, softmax_sum, statistic_count };

// A block of weights has this shape. Its rows are queries in the forward pass and keys in the
// backward pass, so that the largest products read it in row-major order.
constexpr Index block_rows = 16 * tile_row_count, block_columns = 256;

template <class T>
struct Problem {
  Image<T> q, k, v;
  Index pixel_count;

  explicit Problem(const Arguments<T>& arguments)
      : q(arguments.get_input(input::q, {any_size, any_size, any_size, any_size})),
        k(arguments.get_input(input::k, q.size)),
        v(arguments.get_input(input::v, get_shape(any_size))),
        pixel_count(q.size[2] * q.size[3]) {}

  Shape<4> get_shape(Index channels) const { return {q.size[0], channels, q.size[2], q.size[3]}; }

  Index count_threads() const {
    return get_thread_count(ceil_div(pixel_count, block_rows),
                            block_rows * pixel_count * (v.size[1] + 32));
  }
};

// One image of a batch as a (pixel, channel) matrix.
template <class T>
class PixelMatrix : public Scratch<T, 2> {
 public:
  explicit PixelMatrix(Image<T> batch)
      : Scratch<T, 2>({batch.size[2] * batch.size[3], batch.size[1]}), batch(batch) {}

  void gather(Index image) const { copy(batch.slice(0, image, 1), view_as_image()); }
  void scatter(Index image) const { copy(view_as_image(), batch.slice(0, image, 1)); }

 private:
  Image<T> view_as_image() const {
    const Index pixel_stride = this->stride[0];
    return {
        this->data, batch.slice(0, 0, 1).size, {0, 1, batch.size[3] * pixel_stride, pixel_stride}};
  }

  const Image<T> batch;
};

// A (pixel, channel) matrix as (block, channel, pixel within the block), padded with zeros.
template <class T>
Scratch<T, 3> transpose_blocks(Matrix<T> matrix) {
  Scratch<T, 3> blocks({ceil_div(matrix.size[0], block_columns), matrix.size[1], block_columns});
  blocks.clear();
  for (Index block = 0; block < blocks.size[0]; ++block)
    copy(matrix.slice(0, block * block_columns, block_columns).transposed(), blocks[block]);
  return blocks;
}

// Updates one query's `statistics` with `count` logits, and replaces those with their exponentials.
// Returns the factor by which the new maximum scales everything accumulated before.
template <class T>
T update_online_softmax(T* logits, Index count, T* statistics) {
  std::fill(logits + count, logits + round_up(count, lane_count<T>), -infinity<T>);
  Vec<T> maxima = broadcast(statistics[softmax_maximum]), sums{};
  for (Index offset = 0; offset < count; offset += lane_count<T>)
    maxima = max_or_nan(load(logits + offset), maxima);
  T maximum = maxima[0];
  UNROLL for (int lane = 1; lane < lane_count<T>; ++lane) maximum =
      std::max<T>(maximum, maxima[lane]);
  for (Index offset = 0; offset < count; offset += lane_count<T>) {
    const Vec<T> weight = exp(load(logits + offset) - maximum);
    store(logits + offset, weight);
    sums += weight;
  }
  const T factor = exp(broadcast(statistics[softmax_maximum] - maximum))[0];
  statistics[softmax_maximum] = maximum;
  statistics[softmax_sum] = statistics[softmax_sum] * factor + reduce_sum(sums);
  return factor;
}

template <class T>
void scale_row(T* row, Index count, T factor) {
  for (Index offset = 0; factor != 1 && offset < count; offset += lane_count<T>)
    store(row + offset, load(row + offset) * factor);
}

template <class T>
void forward(const Arguments<T>& arguments) {
  const Problem<T> problem(arguments);
  const Index pixel_count = problem.pixel_count, channels = problem.v.size[1];
  const PixelMatrix<T> queries(problem.q), keys(problem.k), values(problem.v),
      context(arguments.get_output(output::result, problem.v.size)),
      statistics(arguments.get_output(output::saved, problem.get_shape(statistic_count)));
  for (Index image = 0; image < problem.q.size[0]; ++image) {
    for (const auto* matrix : {&queries, &keys, &values}) matrix->gather(image);
    const Scratch<T, 3> key_blocks = transpose_blocks<T>(keys);
    context.clear();
    run_parallel(
        ceil_div(pixel_count, block_rows), problem.count_threads(), [&](ThreadRange range) {
          const Scratch<T, 2> weights({block_rows, block_columns});
          for (Index first = range.begin * block_rows; first < range.end * block_rows;
               first += block_rows) {
            const Index query_count = std::min(block_rows, pixel_count - first);
            for (Index query = first; query < first + query_count; ++query)
              statistics(query, softmax_maximum) = -infinity<T>, statistics(query, softmax_sum) = 0;
            for (Index block = 0; block < key_blocks.size[0]; ++block) {
              const Matrix<T> value_block = values.slice(0, block * block_columns, block_columns);
              const Index key_count = value_block.size[0];
              matmul(queries.slice(0, first, query_count), key_blocks[block].slice(1, 0, key_count),
                     weights);
              for (Index row = 0; row < query_count; ++row)
                scale_row(
                    &context(first + row), channels,
                    update_online_softmax(&weights(row), key_count, &statistics(first + row)));
              matmul(weights.slice(0, 0, query_count).slice(1, 0, key_count), value_block,
                     context.slice(0, first, query_count), add);
            }
            for (Index query = first; query < first + query_count; ++query)
              scale_row(&context(query), channels, 1 / statistics(query, softmax_sum));
          }
        });
    context.scatter(image);
    statistics.scatter(image);
  }
}

template <class T>
void backward(const Arguments<T>& arguments) {
  const Problem<T> problem(arguments);
  const Index pixel_count = problem.pixel_count, thread_count = problem.count_threads();
  const Image<T> d_q = arguments.get_gradient(input::q, problem.q.size),
                 d_k = arguments.get_gradient(input::k, problem.k.size),
                 d_v = arguments.get_gradient(input::v, problem.v.size);
  const PixelMatrix<T> queries(problem.q), keys(problem.k), values(problem.v),
      grads(arguments.get_input(input::grad, problem.v.size)),
      context(arguments.get_input(input::result, problem.v.size)),
      statistics(arguments.get_input(input::saved, problem.get_shape(statistic_count))),
      d_queries(d_q), d_keys(d_k), d_values(d_v);
  // Each thread owns some keys, and so has a partial sum for every query.
  const Scratch<T, 3> partial_d_queries({thread_count, pixel_count, problem.q.size[1]});
  // grad · result, which is the weighted mean of the weights' gradients.
  const Scratch<T, 1> means({pixel_count});
  means.clear();
  for (Index image = 0; image < problem.q.size[0]; ++image) {
    for (const auto* matrix : {&queries, &keys, &values, &grads, &context, &statistics})
      matrix->gather(image);
    const Scratch<T, 3> query_blocks = transpose_blocks<T>(queries),
                        grad_blocks = transpose_blocks<T>(grads),
                        statistic_blocks = transpose_blocks<T>(statistics);
    partial_d_queries.clear();
    for (Index query = 0; query < pixel_count; ++query) {
      Vec<T> product{};
      for_each_vector<T>(grads.size[1], [&](Index offset, auto width) INLINE {
        product += load(&grads(query) + offset, width) * load(&context(query) + offset, width);
      });
      means(query) = reduce_sum(product);
    }
    run_parallel(ceil_div(pixel_count, block_rows), thread_count, [&](ThreadRange range) {
      const Scratch<T, 2> weight_scratch({block_rows, block_columns}),
          d_logit_scratch({block_rows, block_columns});
      for (Index first = range.begin * block_rows; first < range.end * block_rows;
           first += block_rows) {
        const Matrix<T> key_block = keys.slice(0, first, block_rows);
        for (Index block = 0; block < query_blocks.size[0]; ++block) {
          const Index first_query = block * block_columns, key_count = key_block.size[0],
                      query_count = std::min(block_columns, pixel_count - first_query);
          const Matrix<T> weights = weight_scratch.slice(0, 0, key_count).slice(1, 0, query_count),
                          d_logits =
                              d_logit_scratch.slice(0, 0, key_count).slice(1, 0, query_count);
          matmul(key_block, query_blocks[block].slice(1, 0, query_count), weights);
          matmul(values.slice(0, first, key_count), grad_blocks[block].slice(1, 0, query_count),
                 d_logits);
          for (Index query = 0; query < query_count; query += lane_count<T>) {
            const Vec<T> maximum = load(&statistic_blocks(block, softmax_maximum, query)),
                         reciprocal = 1 / load(&statistic_blocks(block, softmax_sum, query)),
                         mean = load(&means(first_query + query));
            for (Index key = 0; key < key_count; ++key) {
              const Vec<T> weight = exp(load(&weights(key, query)) - maximum) * reciprocal;
              store(&weights(key, query), weight);
              store(&d_logits(key, query), weight * (load(&d_logits(key, query)) - mean));
            }
          }
          const WriteMode mode = block == 0 ? overwrite : add;
          if (d_v)
            matmul(weights, grads.slice(0, first_query, query_count),
                   d_values.slice(0, first, key_count), mode);
          if (d_k)
            matmul(d_logits, queries.slice(0, first_query, query_count),
                   d_keys.slice(0, first, key_count), mode);
          if (d_q)
            matmul(d_logits.transposed(), key_block,
                   partial_d_queries[range.thread_index].slice(0, first_query, query_count), add);
        }
      }
    });
    for (Index thread = 0; d_q && thread < thread_count; ++thread)
      copy<T>(partial_d_queries[thread], d_queries, thread ? add : overwrite);
    if (d_q) d_queries.scatter(image);
    if (d_k) d_keys.scatter(image);
    if (d_v) d_values.scatter(image);
  }
}

}  // namespace derainops::TARGET::position_attention
