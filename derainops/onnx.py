"""The ONNX translation of the IRNN. The other ops export as their references.

    torch.onnx.export(model, example, custom_translation_table=derainops.onnx.TRANSLATIONS)

It uses no control flow, because OpenVINO miscomputes `Scan` and OpenCV miscomputes `Loop` on
dynamic shapes. Any run of steps `h -> relu(w * h + c)` composes to `clamp(a * h + c, low, high)`,
so a parallel prefix scan needs only log2(length) rounds.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnxscript import opset18 as op

#: With dynamic shapes, the scan is exact for graph inputs of up to this height and width.
MAX_DYNAMIC_SIZE = 65536

_INT64_MIN = -(2**63)
_FLOAT32_LIMIT = 1e30


def _create_indices(*values: int) -> Any:
    return op.Constant(value_ints=values)


def _reverse(x: Any, axis: int) -> Any:
    return op.Slice(x, *map(_create_indices, (-1, _INT64_MIN, axis, -1)))


def _shift(x: Any, distance: int, axis: int) -> Any:
    """Move the 5-D `x` by `distance` along `axis`, filling with zeros."""
    padded = op.Pad(x, _create_indices(*(distance * (index == axis) for index in range(10))))
    return op.Slice(padded, *map(_create_indices, (0, -distance, axis)))


def _scan(inputs: Any, weight: Any, axis: int, length: int, limit: float) -> Any:
    """`h[t] = relu(weight * h[t - 1] + inputs[t])` from `h[-1] = 0`, for (1, N, C, H, W) inputs.

    `limit` stands for infinity, whose product with 0 would be NaN.
    """
    zero, maximum = (op.CastLike(value, weight) for value in (0.0, limit))
    # The first round composes two steps. Their slope is weight², so no later one is negative.
    ceiling, activated = op.Where(op.Less(weight, zero), zero, maximum), op.Relu(inputs)
    low, high = op.Min(activated, ceiling), op.Max(activated, ceiling)
    offset, slope = op.Add(op.Mul(_shift(inputs, 1, axis), weight), inputs), weight
    for round_index in range(1, (length - 1).bit_length()):
        slope = op.Min(op.Mul(slope, slope), maximum)
        earlier = _shift(op.Concat(offset, low, high, axis=0), 2**round_index, axis)
        offset, *bounds = op.Split(op.Add(op.Mul(earlier, slope), offset), axis=0, num_outputs=3)
        low, high = (op.Min(op.Max(bound, low), high) for bound in bounds)
    return op.Min(op.Max(offset, low), high)


def _get_max_length(dimension: Any) -> int:
    if isinstance(dimension, int):
        return dimension
    # An expression in the graph's input sizes, which is small for a pooled or capped grid.
    length = dimension.evaluate(dict.fromkeys(dimension.free_symbols(), MAX_DYNAMIC_SIZE))
    return length if isinstance(length, int) else MAX_DYNAMIC_SIZE


def build_irnn(
    x: Any, weight: Any, bias: Any, max_size: Sequence[int], limit: float = _FLOAT32_LIMIT
) -> Any:
    """The ONNX operators of `derainops.irnn`, for an `x` of at most (height, width) `max_size`."""
    lines, scans = op.Unsqueeze(x, _create_indices(0)), {}
    # Directions: up, right, down, left. Opposite ones share a scan, stacked along the channels.
    for axis, forward, backward in ((3, 2, 0), (4, 1, 3)):
        directions, shape = _create_indices(forward, backward), _create_indices(1, 1, -1, 1, 1)
        inputs = op.Concat(lines, _reverse(lines, axis), axis=2)
        if bias is not None:
            biases = op.Expand(op.Reshape(op.Gather(bias, directions), shape), op.Shape(inputs))
            inputs = op.Add(inputs, _shift(biases, 1, axis))  # The first step has no bias.
        weights = op.Reshape(op.Gather(weight, directions), shape)
        states = _scan(inputs, weights, axis, max_size[axis - 3], limit)
        scans[forward], reversed_scan = op.Split(states, axis=2, num_outputs=2)
        scans[backward] = _reverse(reversed_scan, axis)
    result = op.Concat(*(scans[direction] for direction in range(4)), axis=2)
    return op.Squeeze(result, _create_indices(0))


def _translate_irnn(x: Any, weight: Any, bias: Any, backend: str) -> Any:
    max_size = [_get_max_length(dimension) for dimension in x.shape[2:]]
    limit = min(float(x.dtype.max), _FLOAT32_LIMIT)
    return build_irnn(x, weight, bias, max_size, limit), op.Identity(weight)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {torch.ops.derainops.irnn.default: _translate_irnn}
