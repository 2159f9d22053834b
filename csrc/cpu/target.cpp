// Compiled once for each instruction set, with TARGET naming the namespace.
#include "target.h"

#include "ops/add_subpixels.h"
#include "ops/channel_fusion.h"
#include "ops/conv2d.h"
#include "ops/copy_image.h"
#include "ops/criss_cross_backward.h"
#include "ops/criss_cross_forward.h"
#include "ops/irnn.h"
#include "ops/position_attention.h"

namespace derainops::TARGET {

template <class T>
static void dispatch_kernel(const Arguments<T>& arguments) {
  const std::string& kernel = arguments.call.kernel;
  if (kernel == "irnn") return irnn::forward(arguments);
  if (kernel == "irnn_backward") return irnn::backward(arguments);
  if (kernel == "criss_cross_attention") return criss_cross::forward(arguments);
  if (kernel == "criss_cross_attention_backward") return criss_cross::backward(arguments);
  if (kernel == "channel_fusion") return channel_fusion::forward(arguments);
  if (kernel == "channel_fusion_backward") return channel_fusion::backward(arguments);
  if (kernel == "conv2d") return conv2d::forward(arguments);
  if (kernel == "conv2d_backward") return conv2d::backward(arguments);
  if (kernel == "position_attention") return position_attention::forward(arguments);
  if (kernel == "position_attention_backward") return position_attention::backward(arguments);
  if (kernel == "add_subpixels") return add_subpixels::forward(arguments);
  if (kernel == "add_subpixels_backward") return add_subpixels::backward(arguments);
  if (kernel == "copy_image") return copy_image::forward(arguments);
  require(false, "unknown kernel ", kernel);
}

void run(const Call& call, ThreadPool callers_thread_pool) {
  thread_pool = callers_thread_pool;
  if (call.inputs.at(0).type == Type::float64) return dispatch_kernel(Arguments<double>{call});
  dispatch_kernel(Arguments<float>{call});
}

}  // namespace derainops::TARGET
