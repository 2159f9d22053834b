"""Deferred convolutions, and the elementwise steps that can be fused into them."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from derainops.backends import cpu
from derainops.buffer_pool import allocate_image
from derainops.ops.conv2d.op import conv2d
from derainops.ops.conv2d.reference import Pair, apply_epilogue

#: Bounds the memory that a chain of deferred steps keeps alive.
_MAX_CHAIN_LENGTH = 6
_FLOAT32 = torch.empty(0, dtype=torch.float32, device="cpu")


def allocate_activation(shape: Sequence[int]) -> Tensor:
    x = allocate_image(_FLOAT32, shape, torch.channels_last)
    cpu.advise_huge_pages(x)
    return x


@dataclass(frozen=True)
class Convolution:
    x: "Node"
    #: (out_channels, in_channels / groups, height, width), also for an `Upsampling`.
    weight: Tensor
    bias: Tensor | None
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int

    def fold(self, affine: "Affine") -> "Convolution":
        bias = affine.shift if self.bias is None else self.bias * affine.scale + affine.shift
        return replace(self, weight=self.weight * affine.scale.view(-1, 1, 1, 1), bias=bias)

    def get_result_shape(self) -> tuple[int, ...]:
        batch_size, _, *image_size = self.x.evaluate().shape
        geometry = image_size, self.weight.shape[2:], self.stride, self.padding, self.dilation
        height, width = (
            (size + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1
            for size, kernel_size, stride, padding, dilation in zip(*geometry, strict=True)
        )
        return batch_size, len(self.weight), height, width

    def run(self, residual: Tensor | None, relu: bool) -> Tensor:
        operands = self.x.evaluate(), self.weight, self.bias
        if self.stride == (1, 1) and self.groups == 1:
            return conv2d(
                *operands,
                padding=self.padding,
                dilation=self.dilation,
                residual=residual,
                relu=relu,
            )
        output = torch.conv2d(*operands, self.stride, self.padding, self.dilation, self.groups)
        return apply_epilogue(output, residual, relu)


class Upsampling(Convolution):
    """A transposed convolution whose kernel size is its stride: 1×1 convolutions, interleaved."""

    def get_result_shape(self) -> tuple[int, ...]:
        batch_size, _, height, width = self.x.evaluate().shape
        return batch_size, len(self.weight), height * self.stride[0], width * self.stride[1]

    def run(self, residual: Tensor | None, relu: bool) -> Tensor:
        x, result = self.x.evaluate(), allocate_activation(self.get_result_shape())
        row_count, column_count = self.stride
        bias = None if self.bias is None else self.bias.repeat(column_count)

        def view_rows(image: Tensor, row: int) -> Tensor:
            """Every `row_count`-th row, with each `column_count` pixels as the channels of one."""
            pixels = image.permute(0, 2, 3, 1)[:, row::row_count]
            return pixels.view(len(x), *x.shape[2:], -1).permute(0, 3, 1, 2)

        for row in range(row_count):
            weight = self.weight[:, :, row].permute(2, 0, 1).reshape(-1, x.shape[1], 1, 1)
            inputs = x, weight, bias, None if residual is None else view_rows(residual, row)
            cpu.launch("conv2d", inputs, (view_rows(result, row),), (0, 0, 1, 1, relu))
        return result


@dataclass(frozen=True)
class Affine:
    """`x * scale + shift`, each with one value for each channel."""

    scale: Tensor
    shift: Tensor

    def run(self, x: Tensor, out: Tensor) -> Tensor:
        return torch.addcmul(self.shift.view(-1, 1, 1), x, self.scale.view(-1, 1, 1), out=out)


@dataclass(frozen=True)
class Residual:
    other: "Node"

    def run(self, x: Tensor, out: Tensor) -> Tensor:
        return torch.add(x, self.other.evaluate(), out=out)


@dataclass(frozen=True)
class Relu:
    negative_slope: float | None = None

    def run(self, x: Tensor, out: Tensor) -> Tensor:
        if self.negative_slope is None:
            return torch.clamp_min(x, 0, out=out)
        return torch.ops.aten.leaky_relu.out(x, self.negative_slope, out=out)


type Step = Affine | Residual | Relu


class Node:
    """A channels-last tensor that is computed when it is first needed.

    By then it is known whether anything else still refers to the intermediate results. Those that
    nothing refers to are fused away, so no convolution ever runs twice.
    """

    def __init__(self, source: Tensor | Convolution | Step, parent: "Node | None" = None) -> None:
        self.source, self.parent = source, parent
        self.chain_length: int = 1 if parent is None else parent.chain_length + 1
        #: The deferred nodes that read this one.
        self.readers: weakref.WeakSet[Node] = weakref.WeakSet()
        #: The object through which the program can still read this node.
        self.owner: weakref.ref[object] | None = None
        for operand in self._list_operands():
            operand.readers.add(self)
        if self.chain_length > _MAX_CHAIN_LENGTH:
            self.evaluate()

    @property
    def is_evaluated(self) -> bool:
        return isinstance(self.source, Tensor)

    def evaluate(self) -> Tensor:
        if isinstance(self.source, Tensor):
            return self.source
        chain = [self]
        while (parent := chain[0].parent) is not None and parent._is_temporary():
            chain.insert(0, parent)
        value = _run_chain([node.source for node in chain], chain[0].parent)
        for node in chain:
            for operand in node._list_operands():
                operand.readers.discard(node)
        self.source, self.parent, self.chain_length = value, None, 1
        return value

    def release(self) -> Tensor:
        """The value, which the caller may modify: no deferred node will read it afterwards."""
        value = self.evaluate()
        for reader in list(self.readers):
            reader.evaluate()
        return value

    def _is_temporary(self) -> bool:
        return len(self.readers) == 1 and (self.owner is None or self.owner() is None)

    def _list_operands(self) -> list["Node"]:
        operands = [] if self.parent is None else [self.parent]
        if isinstance(self.source, Convolution):
            operands.append(self.source.x)
        elif isinstance(self.source, Residual):
            operands.append(self.source.other)
        return operands


def _run_chain(chain: Sequence[Tensor | Convolution | Step], parent: Node | None) -> Tensor:
    """`chain` starts with a convolution, a tensor that it may overwrite, or a step on `parent`."""
    first, *steps = chain
    if isinstance(first, Tensor):
        value = first
    elif isinstance(first, Convolution):
        residual, relu = None, False
        while steps and isinstance(steps[0], Affine):
            first = first.fold(steps[0])
            del steps[0]
        if steps and isinstance(steps[0], Residual):
            residual = steps[0].other.evaluate()
            del steps[0]
        if steps and isinstance(steps[0], Relu) and steps[0].negative_slope is None:
            relu = True
            del steps[0]
        value = first.run(residual, relu).contiguous(memory_format=torch.channels_last)
    else:
        assert parent is not None
        x = parent.evaluate()
        value = first.run(x, out=allocate_activation(x.shape))
    for step in steps:
        assert isinstance(step, Affine | Residual | Relu)
        step.run(value, out=value)
    return value
