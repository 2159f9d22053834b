// Winograd's minimal filtering, with the points 0, ±p for a few p, and infinity.
//
// A correlation is Interpolate(Evaluate(filter) * scale * InputTransform(samples)), with `Size`
// products instead of outputs × taps. Pairing +p with -p halves each transform's work.
#pragma once

#include "../core/simd.h"

namespace derainops::TARGET {

template <class T, int Size>
struct Winograd {
  static constexpr int pair_count = Size / 2 - 1;
  // Points near 1 and near each other's reciprocals give the least rounding error.
  static constexpr auto points = Size == 6 ? std::array{0.625, 1.5, 0.} : std::array{1., .5, 2.};

  // powers[pair][n] is p to the n.
  static constexpr auto powers = [] {
    std::array<std::array<T, Size>, pair_count> values{};
    for (int pair = 0; pair < pair_count; ++pair)
      for (int n = 0; n < Size; ++n) values[pair][n] = n ? values[pair][n - 1] * points[pair] : 1;
    return values;
  }();

  // The coefficients, in x², of the product of x² - p² over all pairs but one; last, over all.
  static constexpr auto products = [] {
    std::array<std::array<T, pair_count + 1>, pair_count + 1> values{};
    for (int skipped = 0; skipped <= pair_count; ++skipped) {
      auto& product = values[skipped];
      product[0] = 1;
      for (int pair = 0; pair < pair_count; ++pair)
        for (int n = pair_count; n >= 0 && pair != skipped; --n)
          product[n] = (n ? product[n - 1] : 0) - product[n] * powers[pair][2];
    }
    return values;
  }();

  // The reciprocals of the denominators in Lagrange's interpolation.
  static constexpr auto scale = [] {
    std::array<T, Size> values{1 / products[pair_count][0]};
    for (int pair = 0; pair < pair_count; ++pair) {
      double denominator = 2 * powers[pair][2];
      for (int other = 0; other < pair_count; ++other)
        if (other != pair) denominator *= powers[pair][2] - powers[other][2];
      values[2 * pair + 1] = values[2 * pair + 2] = 1 / denominator;
    }
    values[Size - 1] = 1;
    return values;
  }();

  // Input samples to the Winograd domain.
  struct InputTransform {
    static constexpr int input_size = Size, output_size = Size;
    INLINE static void apply(const Vec<T>* x, Vec<T>* y) {
      auto sum_alternate_terms = [&](int product, int first) INLINE {
        const int degree = product == pair_count ? pair_count : pair_count - 1;
        Vec<T> total = x[first + 2 * degree];
        UNROLL for (int n = 0; n < degree; ++n) total += products[product][n] * x[first + 2 * n];
        return total;
      };
      y[0] = sum_alternate_terms(pair_count, 0);
      y[Size - 1] = sum_alternate_terms(pair_count, 1);
      UNROLL for (int pair = 0; pair < pair_count; ++pair) {
        const Vec<T> even = sum_alternate_terms(pair, 2), odd = sum_alternate_terms(pair, 1);
        y[2 * pair + 1] = even + powers[pair][1] * odd;
        y[2 * pair + 2] = even - powers[pair][1] * odd;
      }
    }
  };

  // A polynomial's coefficients to its values at the points. Filters are `Scaled`.
  template <int Count, bool Scaled = false>
  struct Evaluate {
    static constexpr int input_size = Count, output_size = Size;
    INLINE static void apply(const Vec<T>* x, Vec<T>* y) {
      y[0] = x[0];
      y[Size - 1] = x[Count - 1];
      UNROLL for (int pair = 0; pair < pair_count; ++pair) {
        Vec<T> part[2] = {x[0], powers[pair][1] * x[1]};
        UNROLL for (int n = 2; n < Count; ++n) part[n % 2] += powers[pair][n] * x[n];
        y[2 * pair + 1] = part[0] + part[1];
        y[2 * pair + 2] = part[0] - part[1];
      }
      UNROLL for (int point = 0; point < Size; ++point) y[point] *= Scaled ? scale[point] : 1;
    }
  };

  // The transpose of Evaluate.
  template <int Count, bool Scaled = false>
  struct Interpolate {
    static constexpr int input_size = Size, output_size = Count;
    INLINE static void apply(Vec<T>* x, Vec<T>* y) {
      UNROLL for (int point = 0; point < Size; ++point) x[point] *= Scaled ? scale[point] : 1;
      UNROLL for (int n = 0; n < Count; ++n) y[n] = n == 0           ? x[0]
                                                    : n == Count - 1 ? x[Size - 1]
                                                                     : Vec<T>{};
      UNROLL for (int pair = 0; pair < pair_count; ++pair) {
        const Vec<T> part[2] = {x[2 * pair + 1] + x[2 * pair + 2],
                                x[2 * pair + 1] - x[2 * pair + 2]};
        UNROLL for (int n = 0; n < Count; ++n) y[n] += powers[pair][n] * part[n % 2];
      }
    }
  };
};

// Applies a transform down the columns of a tile of pixels and then along its rows.
// get_source(row, column) points to a pixel's channels. get_writer(row) returns the function that
// takes (column, channel, vector, width) for that row of the result.
template <class T, class Transform>
INLINE inline void transform_tile(Index channels, auto get_source, auto get_writer,
                                  Index prefetch_distance = 0) {
  constexpr int input_size = Transform::input_size, output_size = Transform::output_size;
  constexpr Index chunk_size = 256 / sizeof(T);
  alignas(64) T intermediate[output_size][input_size][chunk_size];
  for (Index first = 0; first < channels; first += chunk_size) {
    const Index count = std::min(chunk_size, channels - first);
    for (int column = 0; column < input_size; ++column) {
      const T* pixels[input_size];
      UNROLL for (int row = 0; row < input_size; ++row) pixels[row] =
          get_source(row, column) + first;
      for_each_vector<T>(count, [&](Index offset, auto width) INLINE {
        Vec<T> x[input_size], y[output_size];
        UNROLL for (int row = 0; row < input_size; ++row) x[row] =
            load(pixels[row] + offset, width);
        if (prefetch_distance && offset % cache_line_length<T> == 0) {
          UNROLL for (int row = 0; row < input_size; ++row)
              __builtin_prefetch(pixels[row] + offset + prefetch_distance);
        }
        Transform::apply(x, y);
        UNROLL for (int row = 0; row < output_size; ++row)
            store(intermediate[row][column] + offset, y[row]);
      });
    }
    for (int row = 0; row < output_size; ++row) {
      const auto store_result = get_writer(row);
      for_each_vector<T>(count, [&](Index offset, auto width) INLINE {
        Vec<T> x[input_size], y[output_size];
        UNROLL for (int column = 0; column < input_size; ++column) x[column] =
            load(intermediate[row][column] + offset);
        Transform::apply(x, y);
        UNROLL for (int column = 0; column < output_size; ++column)
            store_result(column, first + offset, y[column], width);
      });
    }
  }
}

}  // namespace derainops::TARGET
