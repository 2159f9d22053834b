#include <map>

#include "../common/dlpack.h"
#include "huge_pages.h"
#include "target.h"

namespace py = pybind11;
using namespace derainops;

static const std::map<std::string, void (*)(const Call&, ThreadPool)> targets = {
    {"baseline", baseline::run},
#ifdef DERAINOPS_X86
    {"avx2", avx2::run},
    {"avx512", avx512::run},
#endif
};

static void run(const std::string& target, std::uintptr_t parallel_for, Index thread_count,
                std::string kernel, const py::list& inputs, const py::list& outputs,
                std::vector<double> options) {
  const Call call{std::move(kernel), borrow(inputs, Device::cpu), borrow(outputs, Device::cpu),
                  std::move(options)};
  require(targets.contains(target), "unknown target ", target);
  const ThreadPool thread_pool{reinterpret_cast<decltype(ThreadPool::parallel_for)>(parallel_for),
                               thread_count};
  py::gil_scoped_release gil_release;
  targets.at(target)(call, thread_pool);
}

PYBIND11_MODULE(_cpu, module) {
  py::list names;
  for (const auto& target : targets) names.append(target.first);
  module.attr("targets") = names;
  module.def("run", run);
  module.def("advise_huge_pages", [](std::uintptr_t address, Index byte_count) {
    advise_huge_pages(reinterpret_cast<void*>(address), byte_count);
  });
}
