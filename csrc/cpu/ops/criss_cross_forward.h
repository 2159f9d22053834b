#pragma once

#include "criss_cross_lines.h"

namespace derainops::TARGET::criss_cross {

// The online softmax: updates each query's maximum and sum with a line's logits, and replaces
// them with their exponentials. `previous_sums` gets the earlier sum, rescaled to the new maximum.
template <class T>
void update_online_softmax(Matrix<T> logits, Axis axis, const Statistics<T>& softmax,
                           T* previous_sums) {
  for_each_query_vector(logits, [&](Index query, T* begin, T* end, Index stride) INLINE {
    const Vec<T> previous_maximum = axis == rows ? broadcast(-infinity<T>) : softmax.get(0, query);
    Vec<T> maximum = previous_maximum, total{};
    for (T* logit = begin; logit != end; logit += stride)
      maximum = max_or_nan(load(logit), maximum);
    for (T* logit = begin; logit != end; logit += stride) {
      const Vec<T> weight = exp(load(logit) - maximum);
      store(logit, weight);
      total += weight;
    }
    const Vec<T> previous_sum =
        axis == rows ? Vec<T>{} : softmax.get(1, query) * exp(previous_maximum - maximum);
    softmax.set(0, query, maximum);
    softmax.set(1, query, previous_sum + total);
    store(previous_sums + query, previous_sum);
  });
  softmax.store_block();
}

template <class T>
void compute_attention(const Problem<T>& problem, Image<T> result, Image<T> saved) {
  const Index channels = result.size[1];
  sweep_both_axes(problem.v, [&](const Sweep<T>& sweep) {
    Logits<T> logit_source(sweep, problem.q, problem.k, problem.scale);
    Statistics<T> softmax(saved);
    const Scratch<T, 3> values = sweep.allocate_scratch(channels),
                        sums = sweep.allocate_scratch(channels);
    const Scratch<T, 2> context({block_size, channels});
    sweep.for_each_group([&](LineGroup group) {
      const bool is_column_pass = sweep.axis == columns;
      logit_source.gather(group);
      copy(group.view_of(problem.v), values);
      if (is_column_pass) copy(group.view_of(result), sums);
      sweep.for_each_block(group, [&](Index line, Index first, Index count) {
        const Matrix<T> weights = logit_source.compute_block(line, first, count);
        T previous_sums[block_size];
        softmax.select_block(group, line, first, count, is_column_pass);
        update_online_softmax(weights, sweep.axis, softmax, previous_sums);
        matmul(weights.transposed(), values[line], context);
        for (Index query = 0; query < count; ++query) {
          const T block_weight = 1 / softmax(1, query),
                  previous_weight = previous_sums[query] * block_weight;
          T *const dst = &sums(line, first + query), *const src = &context(query);
          for (Index offset = 0; offset < channels; offset += lane_count<T>)
            store(dst + offset,
                  block_weight * load(src + offset) +
                      (is_column_pass ? previous_weight * load(dst + offset) : Vec<T>{}));
        }
      });
      copy(sums, group.view_of(result));
    });
  });
}

// Fills `statistics` with the maximum and the sum of softmax(scale · q·k).
template <class T>
void compute_softmax_statistics(Image<T> q, Image<T> k, T scale, Image<T> statistics) {
  sweep_both_axes(q, [&](const Sweep<T>& sweep) {
    Logits<T> logit_source(sweep, q, k, scale);
    Statistics<T> softmax(statistics);
    sweep.for_each_group([&](LineGroup group) {
      logit_source.gather(group);
      sweep.for_each_block(group, [&](Index line, Index first, Index count) {
        T previous_sums[block_size];
        softmax.select_block(group, line, first, count, sweep.axis == columns);
        update_online_softmax(logit_source.compute_block(line, first, count), sweep.axis, softmax,
                              previous_sums);
      });
    });
  });
}

// Eq. 8's weights are 1 + e over their sum, with e = expm1(R_F ⊙ R_D) tiny. Summing the ones
// separately, in double precision, preserves the part of the result that depends on e.
template <class T>
void compute_attention_with_depth(const Problem<T>& problem, Image<T> result, Image<T> saved) {
  compute_softmax_statistics(problem.q, problem.k, problem.scale,
                             saved.slice(1, features_softmax, 2));
  compute_softmax_statistics(problem.depth, problem.depth, T(1), saved.slice(1, depth_softmax, 2));
  const Index channels = result.size[1], key_count = result.size[2] + result.size[3] - 1;
  const Scratch<double, 3> row_sums({result.size[0], result.size[2], channels});

  sweep_both_axes(problem.v, [&](const Sweep<T>& sweep) {
    Logits<T> logit_source(sweep, problem.q, problem.k, problem.scale, problem.depth);
    Statistics<T> softmaxes(saved.slice(1, 0, excess_sum)), excess(saved.slice(1, excess_sum, 1));
    const Scratch<T, 3> values = sweep.allocate_scratch(channels),
                        sums = sweep.allocate_scratch(channels);
    const Scratch<double, 1> column_sum({channels});
    sweep.for_each_group([&](LineGroup group) {
      const bool is_column_pass = sweep.axis == columns;
      logit_source.gather(group);
      copy(group.view_of(problem.v), values);
      if (is_column_pass) copy(group.view_of(result), sums);
      sweep.for_each_block(group, [&](Index line, Index first, Index count) {
        double* const line_sum =
            is_column_pass ? column_sum.data : &row_sums(group.image, group.first + line);
        if (first == 0) {
          std::fill_n(line_sum, channels, 0.);
          for (Index key = 0; key < sweep.length; ++key)
            for (Index c = 0; c < channels; ++c) line_sum[c] += (&values(line, key))[c];
        }
        const Matrix<T> weights = logit_source.compute_block(line, first, count);
        softmaxes.select_block(group, line, first, count);
        excess.select_block(group, line, first, count, is_column_pass);
        for_each_query_vector(weights, [&](Index query, T* begin, T* end, Index stride) INLINE {
          const JointSoftmax<T> joint(softmaxes, query);
          for (T* weight = begin; weight != end; weight += stride)
            store(weight, joint(load(weight)));
          Vec<T> total = is_column_pass ? excess.get(0, query) : Vec<T>{};
          for (T* weight = begin; weight != end; weight += stride) {
            const Vec<T> e = expm1(load(weight));
            store(weight, e);
            total += e;
          }
          excess.set(0, query, total);
        });
        excess.store_block();
        matmul(weights.transposed(), values[line], sums[line].slice(0, first, count),
               group.get_write_mode());
        for (Index query = 0; is_column_pass && query < count; ++query) {
          const double reciprocal = 1 / (key_count + double(excess(0, query)));
          const double* row_sum = &row_sums(group.image, first + query);
          T *const out = &sums(line, first + query), *const self = &values(line, first + query);
          for (Index c = 0; c < channels; ++c)
            out[c] = (row_sum[c] + line_sum[c] - self[c] + out[c]) * reciprocal;
        }
      });
      copy(sums, group.view_of(result));
    });
  });
}

template <class T>
void forward(const Arguments<T>& arguments) {
  const Problem<T> problem(arguments);
  const Image<T> result = arguments.get_output(output::result, problem.v.size),
                 saved = arguments.get_output(output::saved, problem.get_saved_shape());
  problem.depth ? compute_attention_with_depth(problem, result, saved)
                : compute_attention(problem, result, saved);
}

}  // namespace derainops::TARGET::criss_cross
