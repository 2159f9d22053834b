#pragma once

#include "../common/call.h"

namespace derainops::cuda {

// Queues a kernel on `stream`, or runs its code on the host if the buffers are not `on_gpu`.
void run(const Call&, bool on_gpu, std::uintptr_t stream);

// Why the CUDA runtime cannot use this machine's driver, or nullptr.
const char* driver_error();

}  // namespace derainops::cuda
