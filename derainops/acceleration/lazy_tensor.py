"""A tensor whose memory layout and evaluation are deferred behind an unchanged interface.

A `LazyTensor` reports the strides that torch would have produced, but holds a channels-last
`Node`. The operators that are known to be independent of layout run on the node. Any other operator
first materialises the tensor with its reported strides, so views and aliasing behave as usual.
This happens below autograd, while the model's own Python code runs unmodified.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from derainops import torch_internals
from derainops.acceleration.graph import (
    Affine,
    Convolution,
    Node,
    Relu,
    Residual,
    Step,
    Upsampling,
    allocate_activation,
)
from derainops.ops.conv2d.cpu import is_supported_on_cpu, prefers_cpu_kernel
from derainops.ops.copy_image import copy_image, to_memory_format
from derainops.tensors import get_memory_format

aten = torch.ops.aten

# Besides the operators that torch tags as pointwise, and our own.
_LAYOUT_INDEPENDENT_OPERATORS = frozenset(
    name + suffix
    for suffix in ("", "_backward")
    for name in (
        *("convolution", "native_batch_norm", "native_group_norm", "cat"),
        *("leaky_relu", "_prelu_kernel", "hardswish", "hardswish_", "hardtanh", "elu"),
        *("avg_pool2d", "_adaptive_avg_pool2d", "max_pool2d_with_indices", "mean", "sum", "amax"),
        *("upsample_nearest2d", "upsample_bilinear2d", "upsample_bicubic2d"),
        *("constant_pad_nd", "reflection_pad2d", "replication_pad2d"),
        *("pixel_shuffle", "pixel_unshuffle"),
    )
)
# These need the gradient and the input in one layout: torch 2.11's group norm is otherwise silently
# wrong, and batch norm is slow.
_UNIFORM_LAYOUT_OPERATORS = (
    aten.native_group_norm_backward.default,
    aten.native_batch_norm_backward.default,
)


class _Buffer:
    """What a `LazyTensor` shares with its detached aliases."""

    def __init__(self, node: Node, memory_format: torch.memory_format) -> None:
        self.node, self.memory_format = node, memory_format
        self.materialized: Tensor | None = None
        node.owner = weakref.ref(self)

    def replace_node(self, node: Node) -> None:
        self.node.owner, node.owner, self.node = None, weakref.ref(self), node

    def materialize(self) -> Tensor:
        if self.materialized is None:
            self.materialized = to_memory_format(self.node.release(), self.memory_format)
            del self.node
        return self.materialized


class LazyTensor(Tensor):
    #: None once the tensor has storage of its own.
    buffer: _Buffer | None

    __torch_function__ = torch_internals.DISABLED_TORCH_FUNCTION

    @staticmethod
    def __new__(cls: Any, buffer: _Buffer, shape: Any, dtype: torch.dtype) -> Any:
        channels_last = buffer.memory_format == torch.channels_last
        tensor = torch_internals.create_wrapper_tensor(cls, shape, dtype, channels_last)
        tensor.buffer = buffer
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Inference mode skips autograd, which is where torch decomposes such operators.
        if (composite := torch_internals.get_composite_kernel(operator)) is not None:
            return composite(*args, **kwargs)
        with torch_internals.disable_torch_dispatch():
            handler = _HANDLERS.get(operator)
            if handler is not None and not kwargs:
                result = handler(*args)
                if result is not NotImplemented:
                    return result
            return _run_operator(operator, args, kwargs)

    def _materialize(self) -> None:
        if self.buffer is not None:
            aten.set_.source_Tensor(self, self.buffer.materialize())
            self.buffer = None

    def _set_data(self, value: Tensor) -> None:
        to_plain_tensor(self)
        Tensor.data.__set__(self, to_plain_tensor(value))  # type: ignore[attr-defined]

    data = property(Tensor.data.__get__, _set_data)  # type: ignore[attr-defined]


def _delegate_to_plain_tensor(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(to_plain_tensor(self), name)(*args, **kwargs)


# These read the memory without calling an operator.
for _name in (
    *("numpy", "tolist", "data_ptr", "untyped_storage", "__dlpack__"),
    *("__repr__", "__reduce_ex__", "__deepcopy__"),
):
    setattr(LazyTensor, _name, _delegate_to_plain_tensor(_name))


def is_lazy(x: Any) -> bool:
    """Whether `x` is a `LazyTensor` that has not been materialised."""
    return type(x) is LazyTensor and x.buffer is not None and x.buffer.materialized is None


def to_plain_tensor(x: Tensor) -> Tensor:
    """A differentiable alias of `x` that is an ordinary tensor."""
    return aten.alias.default(x) if type(x) is LazyTensor else x


class ToLazyTensor(torch.autograd.Function):
    """Copies an image into a `LazyTensor` that reports the strides of `memory_format`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, memory_format: torch.memory_format) -> Tensor:
        torch_internals.register_dispatch_rules(LazyTensor)
        value = copy_image(to_plain_tensor(x), allocate_activation(x.shape))
        return _wrap_node(Node(value), x.shape, x.dtype, memory_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return to_plain_tensor(grad), None


def _wrap_node(
    node: Node, shape: Any, dtype: torch.dtype, memory_format: torch.memory_format
) -> Tensor:
    return LazyTensor(_Buffer(node, memory_format), shape, dtype)


def _wrap_result(value: Any, memory_format: torch.memory_format) -> Any:
    if isinstance(value, tuple):
        return tuple(_wrap_result(x, memory_format) for x in value)
    if not isinstance(value, Tensor) or value.is_contiguous():
        return value
    if value.dim() == 4 and value.is_contiguous(memory_format=torch.channels_last):
        return _wrap_node(Node(value), value.shape, value.dtype, memory_format)
    return value.contiguous()


def _iterate_tensors(arguments: Any) -> Iterator[Any]:
    for value in arguments:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _iterate_tensors(value)


def _unwrap(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_unwrap(x) for x in value]
    if is_lazy(value):
        return value.buffer.node.evaluate()
    if type(value) is LazyTensor:
        value._materialize()
    return value


@functools.cache
def _is_layout_independent(operator: Any) -> bool:
    name = operator.overloadpacket.__name__
    return (
        operator.namespace == "derainops"
        or torch.Tag.pointwise in operator.tags
        or name in _LAYOUT_INDEPENDENT_OPERATORS
    ) and torch_internals.is_functional_or_in_place(operator)


def _get_common_format(operator: Any, tensors: list[Any]) -> torch.memory_format | None:
    """The memory format that torch would give the result, if the operands agree on one."""
    formats = {x.buffer.memory_format for x in tensors if is_lazy(x)}
    if len(formats) != 1:
        return None
    (memory_format,) = formats
    if "backward" in operator.__name__:
        return memory_format  # A gradient's strides are unspecified.
    for x in tensors:
        expected = memory_format if x.dim() == 4 else torch.contiguous_format
        if not x.is_contiguous(memory_format=expected):
            return None
    return memory_format


def _run_operator(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors = list(_iterate_tensors((*args, *kwargs.values())))
    memory_format = None
    if _is_layout_independent(operator) and kwargs.get("memory_format") is None:
        memory_format = _get_common_format(operator, tensors)
    if memory_format is None:
        for x in tensors:
            if type(x) is LazyTensor:
                x._materialize()
        return operator(*args, **kwargs)
    in_place = operator.overloadpacket.__name__.endswith("_")
    values = _unwrap(args)
    if operator in _UNIFORM_LAYOUT_OPERATORS:
        values[:2] = [to_memory_format(x, torch.channels_last) for x in values[:2]]
    if in_place and is_lazy(args[0]):
        args[0].buffer.node.release()
    result = operator(*values, **{name: _unwrap(value) for name, value in kwargs.items()})
    return args[0] if in_place else _wrap_result(result, memory_format)


def _is_deferrable(x: Any) -> bool:
    return is_lazy(x) and x.dtype == torch.float32


def _is_plain_float32(*tensors: Any) -> bool:
    return all(
        x is None or (torch_internals.is_plain_tensor(x) and x.dtype == torch.float32 and x.is_cpu)
        for x in tensors
    )


def _append_step(x: Any, step: Step, in_place: bool, parent: Node | None = None) -> Tensor:
    node = Node(step, parent or x.buffer.node)
    if in_place:
        x.buffer.replace_node(node)
        return x
    return _wrap_node(node, x.shape, x.dtype, x.buffer.memory_format)


def _handle_detach(x: Any) -> Any:
    if not is_lazy(x) or torch_internals.is_accumulating_gradient():
        return NotImplemented
    return LazyTensor(x.buffer, x.shape, x.dtype)


def _handle_relu(x: Any, negative_slope: float | None, *, in_place: bool) -> Any:
    return _append_step(x, Relu(negative_slope), in_place) if _is_deferrable(x) else NotImplemented


def _handle_add(x: Any, other: Any, *, in_place: bool) -> Any:
    if not (_is_deferrable(x) and _is_deferrable(other)):
        return NotImplemented
    if x.shape != other.shape or x.stride() != other.stride():
        return NotImplemented
    parent, residual = x.buffer.node, other.buffer.node
    if parent.is_evaluated:
        parent, residual = residual, parent
    residual.evaluate()
    return _append_step(x, Residual(residual), in_place, parent)


def _handle_mul(x: Any, factor: Any, *, in_place: bool) -> Any:
    if not _is_deferrable(x) or type(factor) not in (int, float):
        return NotImplemented
    scale = torch.full(x.shape[1:2], factor, dtype=x.dtype, device=x.device)
    return _append_step(x, Affine(scale, torch.zeros_like(scale)), in_place)


def _handle_cat(tensors: list[Any], dim: int = 0) -> Any:
    layouts = {(len(x), x.shape[2:], x.buffer.memory_format) for x in tensors if is_lazy(x)}
    if dim != 1 or len(layouts) != 1 or not all(map(_is_deferrable, tensors)):
        return NotImplemented
    ((batch_size, image_size, memory_format),) = layouts
    channel_counts = [x.shape[1] for x in tensors]
    result = allocate_activation((batch_size, sum(channel_counts), *image_size))
    for x, part in zip(tensors, result.split(channel_counts, 1), strict=True):
        copy_image(_unwrap(x), part)
    return _wrap_result(result, memory_format)


def _handle_batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, _: float, eps: float
) -> Any:
    if training or not _is_deferrable(x) or not _is_plain_float32(weight, bias, mean, variance):
        return NotImplemented
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    result = _append_step(x, Affine(scale, shift), in_place=False)
    return result, scale.new_empty(0), scale.new_empty(0)


def _create_convolution(x: Any, weight: Tensor, bias: Any, *options: Any) -> Convolution | None:
    """None for invalid arguments, which torch reports, and for most transposed convolutions."""
    *geometry, transposed, output_padding, groups = options
    stride, padding, dilation = [(pair[0], pair[-1]) for pair in geometry]
    if weight.dim() != 4 or min(*stride, *dilation) < 1 or min(padding) < 0:
        return None
    if transposed:
        is_dense = (padding, dilation, groups) == ((0, 0), (1, 1), 1) and not any(output_padding)
        if not is_dense or weight.shape[2:] != stride:
            return None
        weight = weight.transpose(0, 1)
    if x.shape[1] != weight.shape[1] * groups or (
        bias is not None and bias.shape != (len(weight),)
    ):
        return None
    # Copies, because the program may change the parameters before the node is evaluated.
    parameters = weight.clone(), None if bias is None else bias.clone()
    convolution_type = Upsampling if transposed else Convolution
    return convolution_type(x.buffer.node, *parameters, stride, padding, dilation, groups)


def _handle_convolution(x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    if not _is_deferrable(x) or not _is_plain_float32(weight, bias):
        return NotImplemented
    memory_format = x.buffer.memory_format
    if get_memory_format(weight) == torch.channels_last:
        memory_format = torch.channels_last
    if (convolution := _create_convolution(x, weight, bias, *options)) is not None:
        shape = convolution.get_result_shape()
        if min(shape) > 0:
            return _wrap_node(Node(convolution), shape, x.dtype, memory_format)
    return _wrap_result(aten.convolution(_unwrap(x), weight, bias, *options), memory_format)


def _handle_convolution_backward(
    grad: Any, x: Any, weight: Any, bias_shape: Any, *options: Any
) -> Any:
    if not _is_deferrable(x) or not _is_plain_float32(weight):
        return NotImplemented
    _, _, _, transposed, _, groups, mask = options
    stride, padding, dilation = [(pair[0], pair[-1]) for pair in options[:3]]
    grad, value = _unwrap(grad), _unwrap(x)
    if (
        (stride, groups, transposed) == ((1, 1), 1, False)
        and is_supported_on_cpu(weight, padding)
        and prefers_cpu_kernel(value, weight, grad.shape, dilation, has_epilogue=False)
    ):
        bias, saved = weight.new_empty(len(weight)), weight.new_empty(0)
        arguments = value, weight, bias, None, *padding, *dilation, False, "auto"
        gradients = torch.ops.derainops.conv2d_backward(
            grad, None, saved, [*mask, False], *arguments
        )
    else:
        gradients = aten.convolution_backward(grad, value, weight, bias_shape, *options)
    d_x, d_weight, d_bias = (gradients[index] if mask[index] else None for index in range(3))
    if d_weight is not None:
        d_weight = d_weight.contiguous(memory_format=get_memory_format(weight))
    return _wrap_result(d_x, x.buffer.memory_format), d_weight, d_bias


#: Each returns NotImplemented for arguments that it cannot defer or accelerate.
_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _handle_detach,
    aten.convolution.default: _handle_convolution,
    aten.convolution_backward.default: _handle_convolution_backward,
    aten.cat.default: _handle_cat,
    aten.native_batch_norm.default: _handle_batch_norm,
    aten.relu.default: lambda x: _handle_relu(x, None, in_place=False),
    aten.relu_.default: lambda x: _handle_relu(x, None, in_place=True),
    aten.leaky_relu.default: lambda x, slope=0.01: _handle_relu(x, slope, in_place=False),
    aten.leaky_relu_.default: lambda x, slope=0.01: _handle_relu(x, slope, in_place=True),
    aten.add.Tensor: functools.partial(_handle_add, in_place=False),
    aten.add_.Tensor: functools.partial(_handle_add, in_place=True),
    aten.mul.Tensor: functools.partial(_handle_mul, in_place=False),
    aten.mul_.Tensor: functools.partial(_handle_mul, in_place=True),
}
