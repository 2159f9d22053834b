// Channel fusion: one pass over the pixels for the logits, and one product with I + βX.
#pragma once

#include <numeric>

#include "../core/arguments.h"
#include "channel_fusion_passes.h"

namespace derainops::TARGET::channel_fusion {

// The backward kernel's outputs are the gradients of the first four inputs, at the same indices.
namespace input {
constexpr Parameter features{0, "features"}, guide{1, "guide"}, beta{2, "beta"},
    projection{3, "projection"}, grad{4, "grad"}, saved{6, "saved"};
}
namespace output {
constexpr Parameter result{0, "result"}, saved{1, "saved"};
}
namespace option {
constexpr int scale = 0;
}

template <class T>
struct Problem {
  Image<T> features, given_guide, guide;  // Without a guide, the features are their own.
  Matrix<T> projection;
  T beta, scale;
  Index batch_size, channels, rank;

  explicit Problem(const Arguments<T>& arguments)
      : features(arguments.get_input(input::features, {any_size, any_size, any_size, any_size})),
        given_guide(arguments.get_optional_input(
            input::guide, {features.size[0], any_size, features.size[2], features.size[3]})),
        guide(given_guide ? given_guide : features),
        projection(arguments.template get_optional_input<2>(input::projection,
                                                            {features.size[1], guide.size[1]})),
        beta(*arguments.get_input(input::beta, {1, 1, 1, 1}).data),
        scale(arguments.get_option(option::scale)),
        batch_size(features.size[0]),
        channels(features.size[1]),
        rank(guide.size[1]) {
    arguments.check(projection || rank == channels, "guide has ", rank, " channels, expected ",
                    channels);
  }

  // X as (j, i), so that each softmax runs down a lane.
  Scratch<T, 2> compute_weights(Matrix<T> products) const {
    Scratch<T, 2> x({channels, channels});
    if (projection) {
      const Scratch<T, 2> projection_transposed({rank, channels});
      copy(projection.transposed(), projection_transposed);
      matmul(products.transposed(), projection_transposed, x);
    } else {
      copy(products.transposed(), x);
    }
    for (Index i = 0; i < channels; i += lane_count<T>) {
      Vec<T> maximum = broadcast(-infinity<T>), total{};
      for (Index j = 0; j < channels; ++j) {
        store(&x(j, i), scale * load(&x(j, i)));
        maximum = max_or_nan(load(&x(j, i)), maximum);
      }
      for (Index j = 0; j < channels; ++j) {
        store(&x(j, i), exp(load(&x(j, i)) - maximum));
        total += load(&x(j, i));
      }
      for (Index j = 0; j < channels; ++j) store(&x(j, i), load(&x(j, i)) * (1 / total));
    }
    return x;
  }

  void compute_mixing_matrix(Matrix<T> weights, Matrix<T> mixing) const {
    for (Index j = 0; j < channels; ++j) {
      for (Index i = 0; i < channels; i += lane_count<T>)
        store(&mixing(j, i), beta * load(&weights(j, i)));
      mixing(j, j) += 1;
    }
  }
};

template <class T>
void forward(const Arguments<T>& arguments) {
  const Problem<T> problem(arguments);
  const Index channels = problem.channels;
  const Scratch<T, 3> products = compute_channel_products(problem.guide, problem.features);
  copy<T>(products, arguments.template get_output<3>(output::saved, products.size));
  const Scratch<T, 3> mixing({problem.batch_size, channels, channels});
  parallel_for_each(problem.batch_size, 64 * channels * channels, [&](Index image) {
    problem.compute_mixing_matrix(problem.compute_weights(products[image]), mixing[image]);
  });
  mix_channels<T>({{problem.features, mixing}},
                  arguments.get_output(output::result, problem.features.size));
}

template <class T>
void backward(const Arguments<T>& arguments) {
  const Problem<T> problem(arguments);
  const Index batch_size = problem.batch_size, channels = problem.channels, rank = problem.rank;
  const Image<T> features = problem.features,
                 grad = arguments.get_input(input::grad, features.size);
  const View<T, 3> products =
      arguments.template get_input<3>(input::saved, {batch_size, rank, channels});

  // As (j, i), like the weights. It becomes the logits' gradient in place.
  const Scratch<T, 3> d_mixing = compute_channel_products(features, grad);
  const Scratch<T, 3> mixing_transposed({batch_size, channels, channels}),
      d_projections({batch_size, rank, channels});
  const Scratch<T, 3> to_features({batch_size, rank, channels}),
      to_guide({batch_size, channels, rank});
  std::vector<double> d_betas(batch_size);
  parallel_for_each(batch_size, 128 * channels * channels, [&](Index image) {
    const Scratch<T, 2> weights = problem.compute_weights(products[image]);
    const Matrix<T> d = d_mixing[image];
    for (Index i = 0; i < channels; i += lane_count<T>) {
      Vec<T> mean{};
      for (Index j = 0; j < channels; ++j) mean += load(&weights(j, i)) * load(&d(j, i));
      for (Index j = 0; j < channels; ++j)
        store(&d(j, i),
              problem.scale * problem.beta * load(&weights(j, i)) * (load(&d(j, i)) - mean));
      for (Index lane = 0; lane < lane_count<T> && i + lane < channels; ++lane)
        d_betas[image] += mean[lane];
    }
    problem.compute_mixing_matrix(weights, weights);
    copy(weights.transposed(), mixing_transposed[image]);
    if (problem.projection) {
      const Scratch<T, 2> projection({channels, rank});
      copy(problem.projection, projection);
      matmul(d, projection, to_guide[image]);
      matmul(products[image], d, d_projections[image]);
    } else {
      copy(d, to_guide[image]);
    }
    copy(to_guide[image].transposed(), to_features[image]);
    // Both gradients then multiply the features, so one product gives their sum.
    if (!problem.given_guide) copy(to_guide[image], to_features[image], add);
  });

  if (const Image<T> d_features = arguments.get_gradient(input::features, features.size))
    mix_channels<T>({{grad, mixing_transposed}, {problem.guide, to_features}}, d_features);
  if (const Image<T> d_guide = arguments.get_gradient(input::guide, problem.guide.size))
    mix_channels<T>({{features, to_guide}}, d_guide);
  if (const Image<T> d_beta = arguments.get_gradient(input::beta, {1, 1, 1, 1}))
    *d_beta.data = std::accumulate(d_betas.begin(), d_betas.end(), 0.);
  if (const Matrix<T> d_projection =
          arguments.template get_gradient<2>(input::projection, {channels, rank}))
    for (Index image = 0; image < batch_size; ++image)
      copy(d_projections[image].transposed(), d_projection, image ? add : overwrite);
}

}  // namespace derainops::TARGET::channel_fusion
