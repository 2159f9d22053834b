// The arguments of a kernel. Nothing here depends on torch, Python or an instruction set.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace derainops {

using Index = std::int64_t;

enum class Type { absent, float16, bfloat16, float32, float64 };

// A borrowed tensor. Strides count elements.
struct Buffer {
  void* data = nullptr;
  Type type = Type::absent;
  int rank = 0;
  Index size[4] = {1, 1, 1, 1};
  Index stride[4] = {0, 0, 0, 0};
};

struct Call {
  std::string kernel;
  std::vector<Buffer> inputs, outputs;
  std::vector<double> options;
};

inline const char* get_type_name(Type type) {
  constexpr const char* names[] = {"absent", "float16", "bfloat16", "float32", "float64"};
  return names[static_cast<int>(type)];
}

inline std::string format_shape(const Index* sizes, int rank) {
  std::string text = "(";
  for (int axis = 0; axis < rank; ++axis) text += (axis ? ", " : "") + std::to_string(sizes[axis]);
  return text + ")";
}

// Throws std::invalid_argument (a ValueError in Python) with the concatenated `message`.
template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (condition) return;
  std::ostringstream stream;
  (stream << ... << message);
  throw std::invalid_argument(stream.str());
}

}  // namespace derainops
