"""Turns a reference and its kernels into a torch operator with autograd."""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from derainops import torch_internals
from derainops.backends import cpu, dispatch
from derainops.backends.buffers import OptionalTensors
from derainops.tensors import allocate_like, get_memory_format

_LIBRARY = torch.library.Library("derainops", "FRAGMENT")

#: Every `FusedOp`, by name.
FUSED_OPS: dict[str, "FusedOp"] = {}


class FusedOp:
    """Registers `torch.ops.derainops.<name>` and `<name>_backward`.

    Kernels only fill buffers, so one `allocate` fixes shapes and layouts for every backend and for
    tracing. A GPU kernel module defines

        forward(*inputs, result, saved, *options)
        backward(*inputs, grad, result, saved, *gradients, *options)

    and the CPU kernels `<name>` and `<name>_backward` receive the same buffers in the same order.
    In `backward`, `result` is None unless `needs_result`, and so is each gradient not needed.

    The operators' last argument, `backend`, is a forced backend or `"auto"`, which is resolved on
    every call: an exported program runs on whatever device its inputs are on.

    Args:
        tensors: the tensor arguments; a trailing `?` makes one optional.
        options: the scalar arguments, each with its schema type, such as `"float scale"`.
        reference: computes the result from the tensors and options in plain PyTorch.
        allocate: returns the uninitialised result and `saved`, a buffer for the backward pass.
        needs_result: whether the backward kernel reads the result, given `(*options, backend)`.
        layout_index: the index of the tensor whose memory format the result follows.
        gpu_kernels: the kernel module of each GPU backend, imported on first use. The default
            backend on a GPU is the first that can run.
    """

    def __init__(
        self,
        name: str,
        *,
        tensors: Sequence[str],
        options: Sequence[str] = (),
        reference: Callable[..., Tensor],
        allocate: Callable[..., tuple[Tensor, Tensor]],
        needs_result: Callable[..., bool] = lambda *settings: False,
        layout_index: int = 0,
        gpu_kernels: Mapping[str, str] | None = None,
    ) -> None:
        self.name, self.reference, self.allocate = name, reference, allocate
        self.needs_result, self.layout_index = needs_result, layout_index
        self.gpu_kernels, self.tensor_count = dict(gpu_kernels or {}), len(tensors)
        #: The backend for each (requested backend, device, dtype) seen so far.
        self.backend_cache: dict[tuple[str, torch.device, torch.dtype], str] = {}

        declarations = [f"Tensor? {t[:-1]}" if t.endswith("?") else f"Tensor {t}" for t in tensors]
        signature = ", ".join([*declarations, *options, "str backend"])
        # Exported programs store the argument names, so `kept` and `wanted` cannot be renamed.
        self.forward_op = _define_operator(
            f"{name}({signature}) -> (Tensor, Tensor)", self._run_forward, self._allocate_outputs
        )
        self.backward_op = _define_operator(
            f"{name}_backward(Tensor grad, Tensor? result, Tensor kept, bool[] wanted, {signature})"
            f" -> ({', '.join(['Tensor'] * self.tensor_count)})",
            self._run_backward,
            self._allocate_gradients,
        )
        torch.library.register_autograd(
            self.forward_op, self._differentiate, setup_context=self._setup_context, lib=_LIBRARY
        )
        self._function = self._create_autograd_function()
        FUSED_OPS[name] = self

    def __call__(self, *arguments: Any) -> Tensor:
        """Run on validated arguments, on the forced backend or else the default one."""
        requested = dispatch.get_forced_backend()
        if requested not in ("reference", "cpu") and requested not in self.gpu_kernels:
            requested = "auto"
        if requested == "reference":
            return self._run_reference(*arguments)
        if torch_internals.is_function_transform_active():
            if requested != "auto":
                raise RuntimeError(
                    f"the {requested!r} backend cannot run: torch.func and forward-mode "
                    "differentiation require the reference"
                )
            return self._run_reference(*arguments)

        x, tensors = arguments[self.layout_index], arguments[: self.tensor_count]
        if torch_internals.requires_dispatcher(tensors):
            if not torch.compiler.is_exporting() and _uses_reference(
                self.name, requested, x.device, x.dtype
            ):
                return self._run_reference(*arguments)
            return self.forward_op(*arguments, requested)[0]
        # A round trip through torch's dispatcher would take as long as a small GPU kernel.
        if self.select_backend(requested, x.device, x.dtype) == "reference":
            return self._run_reference(*arguments)
        if torch.is_grad_enabled():
            for tensor in tensors:
                if tensor is not None and tensor.requires_grad:
                    return self._function.apply(*arguments, requested)
        return self._run_forward(*arguments, requested)[0]

    def select_backend(self, requested: str, device: torch.device, dtype: torch.dtype) -> str:
        """Resolve `"auto"`, or check that a forced backend can run."""
        key = requested, device, dtype
        backend = self.backend_cache.get(key)
        if backend is None:
            if requested == "auto":
                backend = dispatch.select_default_backend(tuple(self.gpu_kernels), device, dtype)
            else:
                dispatch.check_backend(backend := requested, device, dtype)
            self.backend_cache[key] = backend
        return backend

    def _run_reference(self, *arguments: Any) -> Tensor:
        memory_format = get_memory_format(arguments[self.layout_index])
        return self.reference(*arguments).contiguous(memory_format=memory_format)

    def _allocate_outputs(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        return self.allocate(*arguments[:-1])

    def _allocate_gradients(
        self, grad: Tensor, result: Tensor | None, saved: Tensor, mask: list[bool], *arguments: Any
    ) -> tuple[Tensor, ...]:
        """`mask` says which gradients are needed. An operator cannot return None for the others."""
        pairs = zip(arguments, mask, strict=False)
        return tuple([allocate_like(x) if needed else grad.new_empty(0) for x, needed in pairs])

    def _run_forward(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        result, saved = outputs = self.allocate(*arguments[:-1])
        if not self._launch("forward", arguments, (), outputs):
            result.copy_(self.reference(*arguments[:-1]))
            saved.zero_()
        return outputs

    def _run_backward(
        self, grad: Tensor, result: Tensor | None, saved: Tensor, mask: list[bool], *arguments: Any
    ) -> tuple[Tensor, ...]:
        gradients = self._allocate_gradients(grad, result, saved, mask, *arguments)
        outputs = _apply_mask(gradients, mask)
        if not self._launch("backward", arguments, (grad, result, saved), outputs):
            with torch_internals.enable_autograd_in_kernel():
                values = self._differentiate_reference(grad, mask, arguments, create_graph=False)
            for output, value in zip(outputs, values, strict=True):
                if output is not None:
                    output.zero_() if value is None else output.copy_(value)
        return gradients

    def _launch(
        self,
        direction: str,
        arguments: Sequence[Any],
        extra_inputs: OptionalTensors,
        outputs: OptionalTensors,
    ) -> bool:
        """Fill `outputs` with a kernel. Returns False if the reference has to do so."""
        x, requested = arguments[self.layout_index], arguments[-1]
        if x.numel() == 0:
            for output in outputs:
                if output is not None:
                    output.zero_()
            return True
        backend = self.select_backend(requested, x.device, x.dtype)
        if backend == "reference":
            return False
        inputs = (*arguments[: self.tensor_count], *extra_inputs)
        options = arguments[self.tensor_count : -1]
        if backend == "cpu":
            kernel_name = self.name if direction == "forward" else f"{self.name}_backward"
            cpu.launch(kernel_name, inputs, outputs, options)
            return True
        try:
            kernel = getattr(_import_module(self.gpu_kernels[backend]), direction)
            # Kernels launch on the current device, wherever the tensors are.
            if x.is_cuda and x.get_device() != torch.cuda.current_device():
                with torch.cuda.device(x.device):
                    kernel(*inputs, *outputs, *options)
            else:
                kernel(*inputs, *outputs, *options)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception as error:  # Triton's compilation errors have no common base class.
            if requested != "auto":
                raise
            self.backend_cache[requested, x.device, x.dtype] = "reference"
            summary = f"{type(error).__name__}: {error}".strip().splitlines()[-1]
            dispatch.warn_of_fallback(f"the {backend} kernel of {self.name} failed ({summary})")
            return False
        return True

    def _setup_context(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.mark_non_differentiable(output[1])
        self._save_for_backward(ctx, inputs, *output)

    def _save_for_backward(
        self, ctx: Any, arguments: Sequence[Any], result: Tensor, saved: Tensor
    ) -> None:
        ctx.set_materialize_grads(False)
        ctx.settings = arguments[self.tensor_count :]
        x = arguments[self.layout_index]
        backend = self.select_backend(arguments[-1], x.device, x.dtype)
        needs_result = self.needs_result(*ctx.settings[:-1], backend)
        tensors = arguments[: self.tensor_count]
        ctx.save_for_backward(*tensors, result if needs_result else None, saved)

    def _differentiate(self, ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        *tensors, result, saved = ctx.saved_tensors
        mask, arguments = list(ctx.needs_input_grad[: self.tensor_count]), (*tensors, *ctx.settings)
        gradients: OptionalTensors
        if grad is None:
            gradients = [None] * self.tensor_count
        elif torch.is_grad_enabled():
            gradients = self._differentiate_reference(grad, mask, arguments, create_graph=True)
        elif torch_internals.requires_dispatcher((grad, *tensors)):
            gradients = self.backward_op(grad, result, saved, mask, *arguments)
        else:
            gradients = self._run_backward(grad, result, saved, mask, *arguments)
        return (*_apply_mask(gradients, mask), *[None] * len(ctx.settings))

    def _differentiate_reference(
        self, grad: Tensor, mask: list[bool], arguments: Sequence[Any], create_graph: bool
    ) -> list[Tensor | None]:
        # A new alias for each input keeps its derivative partial if it is derived from another.
        inputs = [
            (x.view_as(x) if create_graph else x.detach().requires_grad_()) if needed else x
            for x, needed in zip(arguments, mask, strict=False)
        ]
        result = self.reference(*inputs, *arguments[self.tensor_count : -1])
        sources = [x for x, needed in zip(inputs, mask, strict=True) if needed]
        gradients = iter(
            torch.autograd.grad(result, sources, grad, create_graph=create_graph, allow_unused=True)
        )
        return [next(gradients) if needed else None for needed in mask]

    def _create_autograd_function(self) -> Any:
        def forward(ctx: Any, *arguments: Any) -> Tensor:
            result, saved = self._run_forward(*arguments)
            self._save_for_backward(ctx, arguments, result, saved)
            return result

        methods = {"forward": staticmethod(forward), "backward": staticmethod(self._differentiate)}
        return type(self.name.title().replace("_", ""), (torch.autograd.Function,), methods)


def trace_as_leaf[**P](function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Make `torch.fx` record a call of `function` as one node, under any imported name."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Any:
        for value in (*args, *kwargs.values()):
            if isinstance(value, Proxy):
                return value.tracer.create_proxy("call_function", wrapper, args, kwargs)
        return function(*args, **kwargs)

    return wrapper


_import_module = functools.cache(importlib.import_module)


@torch_internals.assume_constant_result
def _uses_reference(name: str, requested: str, device: torch.device, dtype: torch.dtype) -> bool:
    return FUSED_OPS[name].select_backend(requested, device, dtype) == "reference"


def _define_operator(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.derainops, name).default
    torch.library.register_fake(operator, fake, lib=_LIBRARY)
    return operator


def _apply_mask(gradients: OptionalTensors, mask: Sequence[bool]) -> list[Tensor | None]:
    return [x if needed else None for x, needed in zip(gradients, mask, strict=True)]
