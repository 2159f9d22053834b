// Reads tensors out of DLPack capsules, so that no torch header is needed.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "call.h"

namespace derainops {

enum class Device : std::int32_t { cpu = 1, cuda = 2, pinned = 3 };

// The leading fields of DLPack's DLManagedTensor.
struct DLTensor {
  char* data;
  Device device;
  std::int32_t device_index, rank;
  std::uint8_t code, bits;
  std::uint16_t lanes;
  const Index *size, *stride;
  std::uint64_t byte_offset;
};

inline Type get_type(const DLTensor& tensor) {
  constexpr int float_code = 2, bfloat_code = 4;
  if (tensor.code == bfloat_code) return Type::bfloat16;
  require(tensor.code == float_code, "a tensor has DLPack type code ", int(tensor.code),
          ", expected a floating-point type");
  return tensor.bits == 16 ? Type::float16 : tensor.bits == 32 ? Type::float32 : Type::float64;
}

// Each item is a capsule, or None for an absent tensor.
inline std::vector<Buffer> borrow(const pybind11::list& capsules, Device device) {
  std::vector<Buffer> buffers;
  for (pybind11::handle capsule : capsules) {
    Buffer& buffer = buffers.emplace_back();
    if (capsule.is_none()) continue;
    auto* tensor = static_cast<const DLTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
    if (!tensor) throw pybind11::error_already_set();
    const Device actual = tensor->device == Device::pinned ? Device::cpu : tensor->device;
    require(actual == device, "a tensor has DLPack device type ", int(actual), ", expected ",
            int(device));
    require(tensor->rank <= 4, "a tensor has ", tensor->rank, " dimensions, expected at most 4");
    buffer.data = tensor->data + tensor->byte_offset;
    buffer.type = get_type(*tensor);
    buffer.rank = tensor->rank;
    for (int axis = 0; axis < tensor->rank; ++axis) {
      buffer.size[axis] = tensor->size[axis];
      buffer.stride[axis] = tensor->stride[axis];
    }
  }
  return buffers;
}

}  // namespace derainops
