// Vectors of VECTOR_BYTES, in the vector extension that GCC and Clang share.
#pragma once

#include <algorithm>
#include <array>
#include <limits>
#include <type_traits>
#include <utility>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "../../common/call.h"

#define INLINE __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace derainops::TARGET {

template <class T>
struct VectorOf {
  typedef T Aligned __attribute__((vector_size(VECTOR_BYTES)));
  typedef T Unaligned __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T))));
};
template <class T>
using Vec = typename VectorOf<T>::Aligned;
template <class V>
using ElementOf = std::decay_t<decltype(std::declval<V>()[0])>;
template <class T>
using Bits = Vec<std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>>;

template <class T>
constexpr int lane_count = VECTOR_BYTES / sizeof(T);
template <class T>
constexpr int cache_line_length = 64 / sizeof(T);
template <class T>
constexpr T infinity = std::numeric_limits<T>::infinity();

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Loads and stores take either FullVector or a count of leading lanes.
struct FullVector {};

template <class T>
INLINE inline Vec<T> broadcast(T x) {
  return x - Vec<T>{};
}

template <class T>
INLINE inline Vec<T> load(const T* src, FullVector = {}) {
  return *reinterpret_cast<const typename VectorOf<T>::Unaligned*>(src);
}

template <class T>
INLINE inline void store(T* dst, Vec<T> x, FullVector = {}) {
  *reinterpret_cast<typename VectorOf<T>::Unaligned*>(dst) = x;
}

template <class T>
INLINE inline Vec<T> load(const T* src, int count) {
  [[maybe_unused]] const int word_count = count * sizeof(T) / 4;
#if defined(__AVX512F__) && VECTOR_BYTES == 64
  return (Vec<T>)_mm512_maskz_loadu_ps((1u << word_count) - 1, src);
#elif defined(__AVX2__) && VECTOR_BYTES == 32
  const auto mask = Bits<float>{0, 1, 2, 3, 4, 5, 6, 7} < word_count;
  return (Vec<T>)_mm256_maskload_ps(reinterpret_cast<const float*>(src), (__m256i)mask);
#else
  Vec<T> x{};
  for (int lane = 0; lane < count; ++lane) x[lane] = src[lane];
  return x;
#endif
}

template <class T>
INLINE inline void store(T* dst, Vec<T> x, int count) {
#if defined(__AVX512F__) && VECTOR_BYTES == 64
  _mm512_mask_storeu_ps(dst, (1u << count * sizeof(T) / 4) - 1, (__m512)x);
#else
  // AVX2's masked store is microcoded on AMD, and slower than this.
  UNROLL for (int lane = 0; lane < lane_count<T> - 1; ++lane) if (lane < count) dst[lane] = x[lane];
#endif
}

// Calls body(offset, width) for each vector of `count` elements; the last may be partial.
template <class T>
INLINE inline void for_each_vector(Index count, auto body) {
  Index offset = 0;
  for (; offset + lane_count<T> <= count; offset += lane_count<T>) body(offset, FullVector{});
  if (offset < count) body(offset, int(count - offset));
}

// A NaN in `x` stays NaN.
template <class V>
INLINE inline V max_or_nan(V lower_bound, V x) {
  return lower_bound > x ? lower_bound : x;
}

template <class V>
INLINE inline ElementOf<V> reduce_sum(V x) {
  ElementOf<V> total = 0;
  UNROLL for (int lane = 0; lane < lane_count<ElementOf<V>>; ++lane) total += x[lane];
  return total;
}

// The first `Terms` terms of Taylor's series for (e^x - 1) / x.
template <int Terms, class V>
INLINE inline V evaluate_exp_series(V x) {
  constexpr auto coefficients = [] {
    std::array<ElementOf<V>, Terms> values;
    double factorial = 1;
    for (int term = 0; term < Terms; ++term) values[term] = 1 / (factorial *= term + 1);
    return values;
  }();
  V total = broadcast(coefficients[Terms - 1]);
  UNROLL for (int term = Terms - 2; term >= 0; --term) total = total * x + coefficients[term];
  return total;
}

// e^x - 1 for x in [0, 1].
template <class V>
INLINE inline V expm1(V x) {
  return x * evaluate_exp_series<sizeof(ElementOf<V>) == 4 ? 9 : 18>(x);
}

// e^x for x up to about 0. Results near underflow become 0, never denormal.
template <class V>
INLINE inline V exp(V x) {
  using T = ElementOf<V>;
  constexpr bool is_float32 = sizeof(T) == 4;
  constexpr int mantissa = std::numeric_limits<T>::digits - 1;
  // Adding this rounds to an integer, and leaves its biased exponent in the lowest bits.
  constexpr T rounding_constant =
      T(3ll << (mantissa - 1)) + std::numeric_limits<T>::max_exponent - 1;
  const V shifted = x * T(1.4426950408889634) + rounding_constant,
          exponent = shifted - rounding_constant;
  const V remainder = x - exponent * T(0.693145751953125) - exponent * T(1.4286068203094173e-6);
  const V result = (1 + remainder * evaluate_exp_series<is_float32 ? 6 : 13>(remainder)) *
                   (V)((Bits<T>)shifted << mantissa);
  return x < T(is_float32 ? -80 : -700) ? V{} : result;
}

// Lane i of the result is lane get_source_lane(i) of `a` followed by `b`.
template <auto get_source_lane, class V>
INLINE inline V shuffle(V a, V b) {
  return [&]<int... lane>(std::integer_sequence<int, lane...>) INLINE {
#ifdef __clang__
    return __builtin_shufflevector(a, b, get_source_lane(lane)...);
#else
    return __builtin_shuffle(a, b, Bits<ElementOf<V>>{get_source_lane(lane)...});
#endif
  }(std::make_integer_sequence<int, lane_count<ElementOf<V>>>{});
}

// Interleaves one half of each `Group` lanes of two vectors of `Lanes`.
template <int Lanes, int Group, int Half>
constexpr int get_zip_lane(int lane) {
  return lane / Group * Group + Half * Group / 2 + lane % Group / 2 + lane % 2 * Lanes;
}

// Interleaves the even or the odd runs of `Run` lanes.
template <int Lanes, int Run, int Odd>
constexpr int get_alternating_lane(int lane) {
  return (lane & Run ? lane - Run + Lanes : lane) + Odd * Run;
}

// Works within 128-bit groups first, where shuffles are cheapest, and then swaps whole groups.
template <class T, int Run = 1>
INLINE inline void transpose(Vec<T> (&rows)[lane_count<T>]) {
  constexpr int n = lane_count<T>, group = 16 / sizeof(T);
  if constexpr (Run < n) {
    Vec<T> next[n];
    UNROLL for (int pair = 0; pair < n / 2; ++pair) {
      if constexpr (Run < group) {
        const int row = pair / (group / 2) * group + pair % (group / 2);
        next[2 * pair] = shuffle<get_zip_lane<n, group, 0>>(rows[row], rows[row + group / 2]);
        next[2 * pair + 1] = shuffle<get_zip_lane<n, group, 1>>(rows[row], rows[row + group / 2]);
      } else {
        const int row = pair / Run * 2 * Run + pair % Run;
        next[row] = shuffle<get_alternating_lane<n, Run, 0>>(rows[row], rows[row + Run]);
        next[row + Run] = shuffle<get_alternating_lane<n, Run, 1>>(rows[row], rows[row + Run]);
      }
    }
    UNROLL for (int row = 0; row < n; ++row) rows[row] = next[row];
    transpose<T, 2 * Run>(rows);
  }
}

}  // namespace derainops::TARGET
