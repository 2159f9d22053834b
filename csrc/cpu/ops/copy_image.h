// Copies an image between memory layouts, several times faster than torch does.
#pragma once

#include "../core/arguments.h"
#include "../core/copy.h"

namespace derainops::TARGET::copy_image {

namespace input {
constexpr Parameter x{0, "x"};
}
namespace output {
constexpr Parameter result{0, "result"};
}

template <class T>
void forward(const Arguments<T>& arguments) {
  const Image<T> x = arguments.get_input(input::x, {any_size, any_size, any_size, any_size});
  copy(x, arguments.get_output(output::result, x.size));
}

}  // namespace derainops::TARGET::copy_image
