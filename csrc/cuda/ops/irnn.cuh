// The IRNN. A block is one warp, and each of its threads scans one line of one channel: a "lane".
//
// Lanes advance by tiles of 32 steps. If the steps are contiguous in memory, a tile is transposed
// through shared memory, so that global memory is always accessed with coalescing.
// `block.run(body)` calls body(thread) on all threads and then synchronises them, which a loop on
// the host can do too.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "../../common/call.h"

#define HOST_DEVICE __host__ __device__ __forceinline__

namespace derainops::irnn {

constexpr int block_size = 32;
using Registers = float[block_size];
// The odd pitch avoids bank conflicts along both axes.
using SharedTile = float[block_size][block_size + 1];

// How the lanes of an (N, C, H, W) image are assigned to blocks. A group is what all four
// directions read: an image if `channels_last`, and otherwise one channel of it.
struct Layout {
  int image_count, channel_count, height, width;
  bool channels_last;

  HOST_DEVICE int count_groups() const { return image_count * (channels_last ? 1 : channel_count); }

  HOST_DEVICE int count_blocks_per_group(bool horizontal) const {
    const Index lane_count = Index(horizontal ? height : width) * (channels_last ? channel_count : 1);
    return (lane_count + block_size - 1) / block_size;
  }
};

// One block's lanes, scanned in one direction.
struct Lanes {
  Layout layout;
  int group, block_in_group;
  bool horizontal, reversed;

  HOST_DEVICE int count_steps() const { return horizontal ? layout.width : layout.height; }
  HOST_DEVICE int count_lines() const { return horizontal ? layout.height : layout.width; }
  HOST_DEVICE bool is_transposed() const { return horizontal && !layout.channels_last; }
  HOST_DEVICE int get_image() const {
    return layout.channels_last ? group : group / layout.channel_count;
  }
  HOST_DEVICE int get_channel(int thread) const {
    return (layout.channels_last ? get_lane(thread) : group) % layout.channel_count;
  }
  HOST_DEVICE int get_line(int thread) const {
    return layout.channels_last ? get_lane(thread) / layout.channel_count : get_lane(thread);
  }
  HOST_DEVICE int get_lane(int thread) const { return block_in_group * block_size + thread; }

  // The direction's first channel in the result, whose order is up, right, down, left.
  HOST_DEVICE int get_channel_offset() const {
    return layout.channel_count * (horizontal ? 1 + 2 * reversed : 2 * !reversed);
  }
};

// One thread's share of a tile in global memory: `count` elements, `stride` apart.
template <class T>
struct TileAccess {
  T* pointer;
  Index stride;
  int count;

  // `first_step` counts from the line's end if `from_end`.
  HOST_DEVICE TileAccess(const Buffer& image, const Lanes& lanes, int channel_offset, bool from_end,
                         int first_step, int thread) {
    const Index step_stride = lanes.horizontal ? image.stride[3] : image.stride[2];
    const Index line_stride = lanes.horizontal ? image.stride[2] : image.stride[3];
    const bool transposed = lanes.is_transposed();
    const int step = first_step + (transposed ? thread : 0);
    const int line = lanes.get_line(transposed ? 0 : thread);
    const int steps_left = lanes.count_steps() - step, lines_left = lanes.count_lines() - line;
    pointer = static_cast<T*>(image.data) + lanes.get_image() * image.stride[0] +
              (channel_offset + lanes.get_channel(thread)) * image.stride[1] + line * line_stride +
              (from_end ? steps_left - 1 : step) * step_stride;
    stride = transposed ? line_stride : from_end ? -step_stride : step_stride;
    count = steps_left <= 0 || lines_left <= 0 ? 0 : transposed ? lines_left : steps_left;
  }

  HOST_DEVICE void load(Registers& values) const {
    // Converting in a second loop keeps all the loads in flight together.
    T loaded[block_size];
#pragma unroll
    for (int index = 0; index < block_size; ++index)
      loaded[index] = index < count ? pointer[index * stride] : T{};
#pragma unroll
    for (int index = 0; index < block_size; ++index) values[index] = float(loaded[index]);
  }

  // A streaming store leaves the cache to data that is read again.
  template <bool streaming>
  HOST_DEVICE void store(const Registers& values) const {
#pragma unroll
    for (int index = 0; index < block_size; ++index) {
      if (index >= count) continue;
#ifdef __CUDA_ARCH__
      if constexpr (streaming) {
        __stcs(pointer + index * stride, T(values[index]));
        continue;
      }
#endif
      pointer[index * stride] = T(values[index]);
    }
  }
};

// A thread moves a row of a shared tile to or from global memory, and scans a column of it.
template <bool column>
HOST_DEVICE void write_shared(SharedTile& tile, int thread, const Registers& values) {
#pragma unroll
  for (int index = 0; index < block_size; ++index)
    (column ? tile[index][thread] : tile[thread][index]) = values[index];
}

template <bool column>
HOST_DEVICE void read_shared(const SharedTile& tile, int thread, Registers& values) {
#pragma unroll
  for (int index = 0; index < block_size; ++index)
    values[index] = column ? tile[index][thread] : tile[thread][index];
}

// All four directions in one launch, those of a group side by side so that they share `x` in L2.
template <class T>
struct ScanForward {
  Layout layout;
  Buffer x, result;
  const float *weight, *bias;

  struct Shared {
    SharedTile tile;
    Registers carried;
  };

  HOST_DEVICE int count_blocks_per_group() const {
    return 2 * (layout.count_blocks_per_group(true) + layout.count_blocks_per_group(false));
  }
  Index count_blocks() const { return Index(layout.count_groups()) * count_blocks_per_group(); }

  template <class Block>
  HOST_DEVICE void operator()(Block block, Shared& shared) const {
    const int index = block.index % count_blocks_per_group() / 2;
    const int horizontal_count = layout.count_blocks_per_group(true);
    const bool horizontal = index < horizontal_count;
    const Lanes lanes{layout, block.index / count_blocks_per_group(),
                      horizontal ? index : index - horizontal_count, horizontal,
                      block.index % 2 == 1};
    if (lanes.is_transposed())
      scan<true>(block, shared, lanes);
    else
      scan<false>(block, shared, lanes);
  }

  template <bool transposed, class Block>
  HOST_DEVICE void scan(Block block, Shared& shared, const Lanes& lanes) const {
    const int offset = lanes.get_channel_offset();
    for (int first = 0; first < lanes.count_steps(); first += block_size) {
      const auto load = [&](int thread, Registers& values) {
        TileAccess<T>(x, lanes, 0, lanes.reversed, first, thread).load(values);
      };
      const auto store = [&](int thread, const Registers& values) {
        TileAccess<T>(result, lanes, offset, lanes.reversed, first, thread)
            .template store<true>(values);
      };
      if constexpr (transposed)
        block.run([&](int thread) {
          Registers values;
          load(thread, values);
          write_shared<false>(shared.tile, thread, values);
        });
      block.run([&](int thread) {
        const int channel = offset + lanes.get_channel(thread);
        const float lane_weight = weight[channel], lane_bias = bias ? bias[channel] : 0;
        Registers values;
        transposed ? read_shared<true>(shared.tile, thread, values) : load(thread, values);
        float carried = first ? shared.carried[thread] : 0;
#pragma unroll
        for (float& value : values) {
          value += carried;
          value = value < 0 ? 0 : value;  // Unlike fmaxf, this propagates NaN.
          carried = lane_weight * value + lane_bias;
        }
        shared.carried[thread] = carried;
        transposed ? write_shared<true>(shared.tile, thread, values) : store(thread, values);
      });
      if constexpr (transposed)
        block.run([&](int thread) {
          Registers values;
          read_shared<false>(shared.tile, thread, values);
          store(thread, values);
        });
    }
  }
};

// Both directions of one axis. Their gradients are summed in the float32 `accumulator`: the
// vertical launch starts it, and the horizontal launch ends by writing the total to `d_x`.
// `parameter_sums` is (weight or bias, direction, channel, image and line).
template <class T>
struct ScanBackward {
  Layout layout;
  Buffer grad, result, accumulator, d_x, parameter_sums;
  const float* weight;
  bool horizontal;

  struct Shared {
    SharedTile grads, states;
    Registers following, d_weight, d_bias;
  };

  Index count_blocks() const {
    return Index(layout.count_groups()) * layout.count_blocks_per_group(horizontal);
  }

  template <class Block>
  HOST_DEVICE void operator()(Block block, Shared& shared) const {
    const int count = layout.count_blocks_per_group(horizontal);
    for (int reversed = 0; reversed < 2; ++reversed) {
      const Lanes lanes{layout, block.index / count, block.index % count, horizontal, reversed == 1};
      if (lanes.is_transposed())
        scan<true>(block, shared, lanes);
      else
        scan<false>(block, shared, lanes);
    }
  }

  template <bool transposed, class Block>
  HOST_DEVICE void scan(Block block, Shared& shared, const Lanes& lanes) const {
    const int offset = lanes.get_channel_offset();
    const bool from_end = !lanes.reversed;
    block.run([&](int thread) {
      shared.following[thread] = shared.d_weight[thread] = shared.d_bias[thread] = 0;
    });
    for (int first = 0; first < lanes.count_steps(); first += block_size) {
      const auto load = [&](int thread, Registers& grads, Registers& states) {
        TileAccess<T>(grad, lanes, offset, from_end, first, thread).load(grads);
        TileAccess<T>(result, lanes, offset, from_end, first, thread).load(states);
      };
      const auto load_total = [&](int thread, Registers& total) {
        TileAccess<float> access(accumulator, lanes, 0, from_end, first, thread);
        if (!horizontal && !lanes.reversed) access.count = 0;
        access.load(total);
      };
      const auto store_total = [&](int thread, Registers& total, const Registers& grads) {
#pragma unroll
        for (int index = 0; index < block_size; ++index) total[index] += grads[index];
        if (horizontal && lanes.reversed)
          TileAccess<T>(d_x, lanes, 0, from_end, first, thread).template store<true>(total);
        else
          TileAccess<float>(accumulator, lanes, 0, from_end, first, thread).store<false>(total);
      };
      if constexpr (transposed)
        block.run([&](int thread) {
          Registers grads, states;
          load(thread, grads, states);
          write_shared<false>(shared.grads, thread, grads);
          write_shared<false>(shared.states, thread, states);
        });
      block.run([&](int thread) {
        const float lane_weight = weight[offset + lanes.get_channel(thread)];
        Registers grads, states, total;
        if constexpr (transposed) {
          read_shared<true>(shared.grads, thread, grads);
          read_shared<true>(shared.states, thread, states);
        } else {
          load(thread, grads, states);
          load_total(thread, total);
        }
        float following = shared.following[thread], d_weight = 0, d_bias = 0;
#pragma unroll
        for (int index = 0; index < block_size; ++index) {
          if (first + index >= lanes.count_steps()) following = 0;
          d_weight += states[index] * following;
          d_bias += following;
          following = states[index] <= 0 ? 0 : grads[index] + lane_weight * following;
          grads[index] = following;
        }
        shared.following[thread] = following;
        shared.d_weight[thread] += d_weight;
        shared.d_bias[thread] += d_bias;
        transposed ? write_shared<true>(shared.grads, thread, grads)
                   : store_total(thread, total, grads);
      });
      if constexpr (transposed)
        block.run([&](int thread) {
          Registers grads, total;
          load_total(thread, total);
          read_shared<false>(shared.grads, thread, grads);
          store_total(thread, total, grads);
        });
    }
    block.run([&](int thread) {
      const int line = lanes.get_line(thread);
      if (line >= lanes.count_lines()) return;
      float* sums = static_cast<float*>(parameter_sums.data) +
                    (offset + lanes.get_channel(thread)) * parameter_sums.stride[2] +
                    Index(lanes.get_image()) * lanes.count_lines() + line;
      sums[0] = shared.d_weight[thread];
      sums[parameter_sums.stride[0]] = shared.d_bias[thread];
    });
  }
};

}  // namespace derainops::irnn
