"""Every use of torch's private API, so that a torch upgrade has one file to check."""

import ctypes
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._library import simple_registry
from torch.autograd import forward_ad
from torch.utils import _pytree

_PLAIN_TENSOR_TYPES = (Tensor, nn.Parameter)
_CPU = torch.device("cpu")

#: As a subclass's `__torch_function__`, leaves every call to its `__torch_dispatch__`.
DISABLED_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
#: A context manager in which operators treat every subclass as an ordinary tensor.
disable_torch_dispatch: Any = torch._C._DisableTorchDispatch


def get_parallel_for_address() -> int | None:
    """The address of `torch_parallel_for`, the stable C interface of torch's thread pool."""
    return ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value


def get_current_stream_handle(device_index: int) -> int:
    """`torch.cuda.current_stream(device_index).cuda_stream`, without constructing a `Stream`."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def get_conv_padding(conv: nn.Conv2d) -> list[int]:
    """(left, right, top, bottom), also for `padding="same"`."""
    return conv._reversed_padding_repeated_twice


def assume_constant_result[F: Callable[..., Any]](function: F) -> F:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_function_transform_active() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_tracing() -> bool:
    """Whether a compiler, tracer or dispatch mode is recording the operators that run."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    )


def is_plain_tensor(x: Tensor) -> bool:
    """Whether the memory of `x` holds its values, with no subclass or wrapper in between."""
    return (
        type(x) in _PLAIN_TENSOR_TYPES
        and torch._C._has_storage(x)
        and not x.is_meta
        and not x.is_neg()
    )


def is_storage_unused(storage: torch.UntypedStorage) -> bool:
    """Whether no tensor refers to `storage`. The Python object holds one reference itself."""
    return torch._C._storage_Use_Count(storage._cdata) == 1


def requires_dispatcher(tensors: Iterable[Tensor | None]) -> bool:
    """Whether a tracer, mode, profiler or tensor subclass has to intercept an op on `tensors`."""
    return (
        is_tracing()
        or torch._C._is_torch_function_mode_enabled()
        or torch.autograd._profiler_enabled()
        or not all(x is None or is_plain_tensor(x) for x in tensors)
    )


@contextmanager
def enable_autograd_in_kernel() -> Iterator[None]:
    """Record operations for autograd inside an operator's kernel, which runs with it excluded."""
    key = torch._C.DispatchKey.AutogradFunctionality
    with torch._C._SetExcludeDispatchKeyGuard(key, False), torch.enable_grad():
        yield


def is_accumulating_gradient() -> bool:
    """Whether autograd is storing a gradient in a leaf's `.grad`."""
    node = torch._C._current_autograd_node()
    return node is not None and node.name().endswith("AccumulateGrad")


def has_saved_tensor_hooks() -> bool:
    """True during a non-reentrant activation checkpoint's forward pass and recomputation."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def get_checkpoint_frame() -> Any:
    """The state of the non-reentrant activation checkpoint whose forward pass is running, or None.

    Its attribute `recompute_fn` repeats that forward pass during the backward pass.
    """
    if torch.compiler.is_compiling():
        return None
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is None or not getattr(hooks[0], "__qualname__", "").startswith("_checkpoint_hook."):
        return None
    pack_hook: Any = hooks[0]
    return pack_hook.__closure__[pack_hook.__code__.co_freevars.index("frame")].cell_contents


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def has_forward_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    return hook in module._forward_hooks.values()


def replace_leaves[T](tree: Any, leaf_type: type[T], function: Callable[[T], Any]) -> Any:
    """Apply `function` to each `leaf_type` in nested containers. Without any, return `tree`."""
    if not _pytree.tree_any(lambda leaf: isinstance(leaf, leaf_type), tree):
        return tree
    return _pytree.tree_map_only(leaf_type, function, tree)


def create_wrapper_tensor(
    subclass: type[Tensor], shape: Sequence[int], dtype: torch.dtype, channels_last: bool
) -> Any:
    """A CPU image of `subclass` with no storage. Native code that asks for its memory raises."""
    _, channels, height, width = shape
    strides = (1, width * channels, channels) if channels_last else (height * width, width, 1)
    tensor = Tensor._make_wrapper_subclass(
        subclass, shape, (channels * height * width, *strides), dtype=dtype, device=_CPU
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


@functools.cache
def register_dispatch_rules(subclass: Any) -> None:
    """Register `subclass.__torch_dispatch__` as the rule of every operator.

    Without a rule, torch imports `torch.distributed.tensor` to compare the subclass with DTensor,
    which takes two thirds as long as importing torch.
    """
    for name in torch._C._dispatch_get_all_op_names():
        rules = simple_registry.singleton.find(name).torch_dispatch_rules
        rules.register(subclass, subclass.__torch_dispatch__.__func__)


@functools.cache
def get_composite_kernel(operator: Any) -> Callable[..., Any] | None:
    """The implementation of `operator` in terms of other operators, if it has no other."""
    keys, has_kernel = torch._C.DispatchKey, torch._C._dispatch_has_kernel_for_dispatch_key
    name = operator.name()
    if not torch._C._dispatch_has_kernel(name) or has_kernel(name, keys.CPU):
        return None
    if not has_kernel(name, keys.CompositeImplicitAutograd):
        return None
    return functools.partial(operator._op_dk, keys.CompositeImplicitAutograd)


def is_functional_or_in_place(operator: Any) -> bool:
    """Whether `operator` neither aliases nor mutates an argument, other than `x` in `x.op_()`."""
    schema = operator._schema
    arguments = schema.arguments[1:] if schema.name.endswith("_") else schema.arguments
    return all(argument.alias_info is None for argument in arguments)
