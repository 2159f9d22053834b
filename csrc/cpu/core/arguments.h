// A call's buffers as typed views, each checked against the shape that the kernel assumes.
#pragma once

#include "view.h"

namespace derainops::TARGET {

constexpr Index any_size = -1;

// A tensor's index among a call's inputs or outputs, and its name in error messages.
struct Parameter {
  std::size_t index;
  const char* name;
};

template <class T>
struct Arguments {
  const Call& call;

  template <std::size_t Rank = 4>
  View<T, Rank> get_input(Parameter parameter, Shape<Rank> shape) const {
    check(call.inputs.at(parameter.index).type != Type::absent, parameter.name, " is missing");
    return get_optional_input<Rank>(parameter, shape);
  }

  // The view is empty if the tensor is absent.
  template <std::size_t Rank = 4>
  View<T, Rank> get_optional_input(Parameter parameter, Shape<Rank> shape) const {
    return get_view<Rank>(call.inputs.at(parameter.index), parameter.name, shape);
  }

  template <std::size_t Rank = 4>
  View<T, Rank> get_output(Parameter parameter, Shape<Rank> shape) const {
    const auto view = get_view<Rank>(call.outputs.at(parameter.index), parameter.name, shape);
    Index byte_count = sizeof(T);
    for (Index size : view.size) byte_count *= size;
    advise_huge_pages(view.data, byte_count);
    return view;
  }

  // A backward kernel's output for the input `parameter`. The view is empty if it is not needed.
  template <std::size_t Rank = 4>
  View<T, Rank> get_gradient(Parameter parameter, Shape<Rank> shape) const {
    return get_output<Rank>(parameter, shape);
  }

  double get_option(int index) const { return call.options.at(index); }

  void check(bool condition, const auto&... message) const {
    require(condition, call.kernel, ": ", message...);
  }

 private:
  template <std::size_t Rank>
  View<T, Rank> get_view(const Buffer& buffer, const char* name, Shape<Rank> shape) const {
    constexpr Type type = sizeof(T) == 4 ? Type::float32 : Type::float64;
    View<T, Rank> view{static_cast<T*>(buffer.data)};
    if (buffer.type == Type::absent) return view;
    check(buffer.type == type, name, " is ", get_type_name(buffer.type), ", expected ",
          get_type_name(type));
    bool matches = buffer.rank <= int(Rank);
    for (std::size_t axis = 0; axis < Rank; ++axis) {
      if (shape[axis] == any_size) shape[axis] = buffer.size[axis];
      matches &= shape[axis] == buffer.size[axis];
      view.size[axis] = buffer.size[axis];
      view.stride[axis] = buffer.stride[axis];
    }
    if (!matches)
      check(false, name, " has shape ", format_shape(buffer.size, buffer.rank), ", expected ",
            format_shape(shape.data(), Rank));
    return view;
  }
};

}  // namespace derainops::TARGET
