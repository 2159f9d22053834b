// The backward pass recomputes each block of weights from the saved statistics.
#pragma once

#include "criss_cross_lines.h"

namespace derainops::TARGET::criss_cross {

// Turns the gradient of the logits into those of q, k and depth.
template <class T>
class LogitGradients {
 public:
  LogitGradients(const Sweep<T>& sweep, const Logits<T>& logit_source)
      : logit_source(logit_source),
        d_queries(sweep.allocate_scratch(logit_source.width)),
        d_keys(sweep.allocate_scratch(logit_source.width)) {}

  void accumulate(Matrix<T> d_logits, Index line, Index first) const {
    const Index count = d_logits.size[1];
    matmul(d_logits.transposed(), logit_source.keys[line], d_queries[line].slice(0, first, count));
    matmul(d_logits, logit_source.queries[line].slice(0, first, count), d_keys[line],
           first ? add : overwrite);
  }

  void scatter(LineGroup group, WriteMode mode, Image<T> d_q, Image<T> d_k,
               Image<T> d_depth = {}) const {
    scale_in_place(d_queries.slice(0, 0, group.count), logit_source.q.size[1], logit_source.scale);
    if (d_q) copy(d_queries, group.view_of(d_q), mode);
    if (d_k) copy(d_keys, group.view_of(d_k), mode);
    if (!d_depth) return;
    copy(d_queries.slice(2, logit_source.width - 1, 1), group.view_of(d_depth), mode);
    copy(d_keys.slice(2, logit_source.width - 1, 1), group.view_of(d_depth), add);
  }

 private:
  const Logits<T>& logit_source;
  const Scratch<T, 3> d_queries, d_keys;
};

template <class T>
struct Gradients {
  Image<T> q, k, v, depth;
};

// All of plain attention's gradients. With depth, the two inner softmaxes' sums are held fixed
// here, and `logit_grad_sums` gets the sum of each pixel's logit gradients.
template <class T>
void backward_through_weights(const Problem<T>& problem, Image<T> grad, Image<T> result,
                              Image<T> saved, Gradients<T> d, Image<T> logit_grad_sums) {
  const Index channels = result.size[1];
  const T key_count = result.size[2] + result.size[3] - 1;
  // grad · result, which is the weighted mean of the weights' gradients.
  const Scratch<T, 4> means(problem.get_shape(1));
  sweep_both_axes(problem.v, [&](const Sweep<T>& sweep) {
    Logits<T> logit_source(sweep, problem.q, problem.k, problem.scale, problem.depth);
    const LogitGradients<T> logit_gradients(sweep, logit_source);
    Statistics<T> statistics(saved), mean(means), total(logit_grad_sums);
    const Scratch<T, 3> values = sweep.allocate_scratch(channels),
                        grads = sweep.allocate_scratch(channels);
    const Scratch<T, 2> transposed_block({channels, block_size}),
        d_weights({sweep.length, block_size});
    const Scratch<T, 2> d_values({sweep.length, channels});
    transposed_block.clear();
    sweep.for_each_group([&](LineGroup group) {
      logit_source.gather(group);
      copy(group.view_of(grad), grads);
      if (sweep.axis == rows) {
        copy(group.view_of(result), values);
        for (Index x = 0; x < sweep.length; ++x) {
          Vec<T> product{};
          for_each_vector<T>(channels, [&](Index offset, auto width) INLINE {
            product += load(&grads(0, x) + offset, width) * load(&values(0, x) + offset, width);
          });
          means(group.image, 0, group.first, x) = reduce_sum(product);
        }
      }
      copy(group.view_of(problem.v), values);
      sweep.for_each_block(group, [&](Index line, Index first, Index count) {
        const Matrix<T> weights = logit_source.compute_block(line, first, count),
                        block = grads[line].slice(0, first, count);
        copy(block.transposed(), transposed_block);
        matmul(values[line], transposed_block.slice(1, 0, count), d_weights);
        statistics.select_block(group, line, first, count);
        mean.select_block(group, line, first, count);
        for_each_query_vector(weights, [&](Index query, T* begin, T* end, Index stride) INLINE {
          const Vec<T> mean_gradient = mean.get(0, query);
          T* d_weight = &d_weights(0, query);
          if (!problem.depth) {
            const Vec<T> maximum = statistics.get(0, query),
                         reciprocal = 1 / statistics.get(1, query);
            for (T* weight = begin; weight != end; weight += stride, d_weight += stride) {
              const Vec<T> w = exp(load(weight) - maximum) * reciprocal;
              store(weight, w);
              store(d_weight, w * (load(d_weight) - mean_gradient));
            }
            return;
          }
          const JointSoftmax<T> joint(statistics, query);
          for (T* weight = begin; weight != end; weight += stride)
            store(weight, joint(load(weight)));
          const Vec<T> reciprocal = 1 / (key_count + statistics.get(excess_sum, query));
          Vec<T> logit_grad_sum{};
          for (T* weight = begin; weight != end; weight += stride, d_weight += stride) {
            const Vec<T> product = load(weight), w = (1 + expm1(product)) * reciprocal;
            const Vec<T> d_logit = product * w * (load(d_weight) - mean_gradient);
            store(weight, w);
            store(d_weight, d_logit);
            logit_grad_sum += d_logit;
          }
          total.set(0, query, logit_grad_sum);
        });
        if (problem.depth) {
          logit_source.fill_diagonal(first, count, 0);
          total.select_block(group, line, first, count, false);
          total.store_block(group.get_write_mode());
        }
        logit_gradients.accumulate(d_weights.slice(1, 0, count), line, first);
        if (!d.v) return;
        matmul(weights, block, d_values, first ? add : overwrite);
        // This line's values are not needed again, so their gradient overwrites them.
        if (first + count == sweep.length) copy(d_values, values[line]);
      });
      logit_gradients.scatter(group, group.get_write_mode(), d.q, d.k, d.depth);
      if (d.v) copy(values, group.view_of(d.v), group.get_write_mode());
    });
  });
}

// Adds the gradient through the denominator of softmax(scale · q·k): -logit_grad_sums · softmax.
template <class T>
void backward_through_softmax_sum(Image<T> q, Image<T> k, T scale, Image<T> statistics,
                                  Image<T> logit_grad_sums, Image<T> d_q, Image<T> d_k) {
  if (!d_q && !d_k) return;
  sweep_both_axes(q, [&](const Sweep<T>& sweep) {
    Logits<T> logit_source(sweep, q, k, scale);
    const LogitGradients<T> logit_gradients(sweep, logit_source);
    Statistics<T> softmax(statistics), total(logit_grad_sums);
    sweep.for_each_group([&](LineGroup group) {
      logit_source.gather(group);
      sweep.for_each_block(group, [&](Index line, Index first, Index count) {
        const Matrix<T> logits = logit_source.compute_block(line, first, count);
        softmax.select_block(group, line, first, count);
        total.select_block(group, line, first, count);
        for_each_query_vector(logits, [&](Index query, T* begin, T* end, Index stride) INLINE {
          const Vec<T> maximum = softmax.get(0, query),
                       factor = -total.get(0, query) / softmax.get(1, query);
          for (T* logit = begin; logit != end; logit += stride)
            store(logit, exp(load(logit) - maximum) * factor);
        });
        logit_gradients.accumulate(logits, line, first);
      });
      logit_gradients.scatter(group, add, d_q, d_k);
    });
  });
}

template <class T>
void backward(const Arguments<T>& arguments) {
  const Problem<T> problem(arguments);
  const Image<T> saved = arguments.get_input(input::saved, problem.get_saved_shape());
  const Gradients<T> d{arguments.get_gradient(input::q, problem.q.size),
                       arguments.get_gradient(input::k, problem.q.size),
                       arguments.get_gradient(input::v, problem.v.size),
                       arguments.get_gradient(input::depth, problem.get_shape(1))};
  const Scratch<T, 4> logit_grad_sums(problem.get_shape(1));
  backward_through_weights<T>(problem, arguments.get_input(input::grad, problem.v.size),
                              arguments.get_input(input::result, problem.v.size), saved, d,
                              logit_grad_sums);
  if (!problem.depth) return;
  backward_through_softmax_sum<T>(problem.q, problem.k, problem.scale,
                                  saved.slice(1, features_softmax, 2), logit_grad_sums, d.q, d.k);
  backward_through_softmax_sum<T>(problem.depth, problem.depth, 1, saved.slice(1, depth_softmax, 2),
                                  logit_grad_sums, d.depth, d.depth);
}

}  // namespace derainops::TARGET::criss_cross
