#include <algorithm>
#include <climits>
#include <memory>

#include "launch.h"
#include "ops/irnn.cuh"

namespace derainops::cuda {
namespace {

struct Block {
  int index;

  template <class Body>
  HOST_DEVICE void run(Body body) const {
#ifdef __CUDA_ARCH__
    body(threadIdx.x);
    __syncthreads();
#else
    for (int thread = 0; thread < irnn::block_size; ++thread) body(thread);
#endif
  }
};

template <class Kernel>
__global__ void __launch_bounds__(irnn::block_size, 1)
    run_block(const __grid_constant__ Kernel kernel) {
  __shared__ typename Kernel::Shared shared;
  kernel(Block{int(blockIdx.x)}, shared);
}

template <class Kernel>
void launch(const Kernel& kernel, bool on_gpu, cudaStream_t stream) {
  const Index block_count = kernel.count_blocks();
  require(block_count <= INT_MAX, "irnn: needs ", block_count, " blocks, expected under 2^31");
  if (on_gpu) {
    run_block<<<block_count, irnn::block_size, 0, stream>>>(kernel);
    if (const cudaError_t error = cudaGetLastError())
      throw std::runtime_error(cudaGetErrorString(error));
    return;
  }
  const auto shared = std::make_unique<typename Kernel::Shared>();
  for (int index = 0; index < block_count; ++index) kernel(Block{index}, *shared);
}

const Buffer& check_buffer(const char* name, const Buffer& buffer, Type type,
                           std::initializer_list<Index> shape) {
  require(buffer.type == type, "irnn: ", name, " is ", get_type_name(buffer.type), ", expected ",
          get_type_name(type));
  if (!std::equal(shape.begin(), shape.end(), buffer.size))
    require(false, "irnn: ", name, " has shape ", format_shape(buffer.size, buffer.rank),
            ", expected ", format_shape(shape.begin(), shape.size()));
  return buffer;
}

const float* get_parameter(const char* name, const Buffer& buffer, Index channel_count) {
  if (buffer.type == Type::absent) return nullptr;
  return static_cast<const float*>(
      check_buffer(name, buffer, Type::float32, {4, channel_count}).data);
}

// The result is dense and four times the size of `x`, so its strides decide the layout.
irnn::Layout get_layout(const Buffer& x, const Buffer& result) {
  const auto [n, c, h, w] = x.size;
  require(std::max(h, w) * 4 * c <= INT_MAX && n * c <= INT_MAX, "irnn: x has ", n, " images of ",
          c, " channels and ", std::max(h, w), " lines, too many for 32-bit indices");
  check_buffer("result", result, x.type, {n, 4 * c, h, w});
  return {int(n), int(c), int(h), int(w), result.stride[1] == 1};
}

template <class T>
void launch_forward(const Call& call, bool on_gpu, cudaStream_t stream) {
  enum Input { x, weight, bias };
  const Buffer& result = call.outputs.at(0);
  const irnn::Layout layout = get_layout(call.inputs.at(x), result);
  launch(irnn::ScanForward<T>{layout, call.inputs.at(x), result,
                              get_parameter("weight", call.inputs.at(weight), layout.channel_count),
                              get_parameter("bias", call.inputs.at(bias), layout.channel_count)},
         on_gpu, stream);
}

template <class T>
void launch_backward(const Call& call, bool on_gpu, cudaStream_t stream) {
  enum Input { grad, result, weight };
  enum Output { accumulator, d_x, parameter_sums };
  const auto &inputs = call.inputs, &outputs = call.outputs;
  const irnn::Layout layout = get_layout(outputs.at(d_x), inputs.at(result));
  const auto [n, c, h, w] = outputs.at(d_x).size;
  for (const bool horizontal : {false, true})
    launch(
        irnn::ScanBackward<T>{
            layout, check_buffer("grad", inputs.at(grad), outputs.at(d_x).type, {n, 4 * c, h, w}),
            inputs.at(result),
            check_buffer("accumulator", outputs.at(accumulator), Type::float32, {n, c, h, w}),
            outputs.at(d_x),
            check_buffer("parameter_sums", outputs.at(parameter_sums), Type::float32,
                         {2, 4, c, n * std::max(h, w)}),
            get_parameter("weight", inputs.at(weight), c), horizontal},
        on_gpu, stream);
}

template <class T>
void launch_by_name(const Call& call, bool on_gpu, cudaStream_t stream) {
  (call.kernel == "irnn" ? launch_forward<T> : launch_backward<T>)(call, on_gpu, stream);
}

}  // namespace

void run(const Call& call, bool on_gpu, std::uintptr_t stream_address) {
  const auto stream = reinterpret_cast<cudaStream_t>(stream_address);
  switch (call.inputs.at(0).type) {
    case Type::float32:
      return launch_by_name<float>(call, on_gpu, stream);
    case Type::float16:
      return launch_by_name<__half>(call, on_gpu, stream);
    case Type::bfloat16:
      return launch_by_name<__nv_bfloat16>(call, on_gpu, stream);
    default:
      require(false, "irnn: there is no CUDA kernel for ", get_type_name(call.inputs.at(0).type));
  }
}

const char* driver_error() {
  int device_count;
  const cudaError_t error = cudaGetDeviceCount(&device_count);
  return error ? cudaGetErrorString(error) : nullptr;
}

}  // namespace derainops::cuda
