#include "../common/dlpack.h"
#include "launch.h"

namespace py = pybind11;
using namespace derainops;

static void run(bool on_gpu, std::uintptr_t stream, std::string kernel, const py::list& inputs,
                const py::list& outputs, std::vector<double> options) {
  const Device device = on_gpu ? Device::cuda : Device::cpu;
  const Call call{std::move(kernel), borrow(inputs, device), borrow(outputs, device),
                  std::move(options)};
  py::gil_scoped_release released;
  cuda::run(call, on_gpu, stream);
}

PYBIND11_MODULE(_cuda, module) {
  module.def("run", run);
  module.def("driver_error", cuda::driver_error);
}
