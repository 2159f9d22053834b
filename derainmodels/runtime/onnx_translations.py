"""ONNX translations of the calls in the built-in networks' `torch.fx` graphs.

Each takes the arguments of the function that it translates. They read every size from the graph at
run time, and use only operators that ONNX Runtime, OpenVINO and OpenCV all compute correctly.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from onnx_ir import DataType
from onnxscript import opset18 as op

import derainops
from derainmodels.models import resampling
from derainops.layers.channel_fusion import fuse_with_convolved_guide
from derainops.layers.conv2d import _apply_epilogue
from derainops.ops.position_attention.op import position_attention

#: An ONNX value, or a constant: a tensor, a number or a list of integers.
type Value = Any


def _get_size(x: Value) -> Value:
    return op.Slice(op.Shape(x), [2], [4])


def _count_cells(size: Value, stride: int) -> Value:
    return op.Div(op.Add(size, stride - 1), stride)


def _to_float(x: Value) -> Value:
    return op.Cast(x, to=DataType.FLOAT)


def _translate_getitem(x: Value, index: slice | tuple[slice, ...]) -> Value:
    *leading, last = index if isinstance(index, tuple) else [index]
    assert last.step is None and all(entry == slice(None) for entry in leading)
    return op.Slice(x, [last.start or 0], [last.stop or 2**31 - 1], [len(leading)])


def _translate_epilogue(x: Value, residual: Value = None, relu: bool = False) -> Value:
    x = x if residual is None else op.Add(x, residual)
    return op.Relu(x) if relu else x


def _translate_conv(
    x: Value, weight: Value, bias: Value, stride: Any, padding: Any, dilation: Any, groups: int = 1
) -> Value:
    strides, pads, dilations = (
        [value] * 2 if isinstance(value, int) else list(value)
        for value in (stride, padding, dilation)
    )
    options = {"strides": strides, "pads": pads * 2, "dilations": dilations, "group": groups}
    return op.Conv(x, weight, bias, kernel_shape=weight.shape[2:], **options)


def _translate_fused_conv(
    x: Value,
    weight: Value,
    bias: Value = None,
    *,
    padding: Any = 0,
    dilation: Any = 1,
    **epilogue: Any,
) -> Value:
    return _translate_epilogue(_translate_conv(x, weight, bias, 1, padding, dilation), **epilogue)


def _translate_conv_transpose(
    x: Value, weight: Value, bias: Value, stride: Sequence[int], padding: Sequence[int], *rest: Any
) -> Value:
    assert rest == ((0, 0), 1, (1, 1)), "output padding, groups and dilation are not translated"
    options = {"strides": stride, "pads": [*padding, *padding], "kernel_shape": weight.shape[2:]}
    return op.ConvTranspose(x, weight, bias, **options)


def _translate_pad(x: Value, multiple: int, minimum: int = 1) -> Value:
    if multiple == minimum == 1:
        return x
    size = _get_size(x)
    padded_size = op.Mul(_count_cells(op.Max(size, minimum), multiple), multiple)
    return op.Pad(x, op.Concat([0] * 6, op.Sub(padded_size, size), axis=0), mode="edge")


def _translate_resize(x: Value, size: Value) -> Value:
    shape = op.Concat(op.Slice(op.Shape(x), [0], [2]), size, axis=0)
    return op.Resize(x, None, None, shape, mode="linear")


def _translate_pool(x: Value, size: Value, factor: int | None = None) -> Value:
    """Two products with the matrices of `resampling.create_pooling_matrix`."""
    matrices = []
    for axis in (0, 1):
        side, count = op.Gather(_get_size(x), axis), op.Gather(size, axis)
        position_step, cell_step = (count, side) if factor is None else (1, factor)
        cells = op.Unsqueeze(op.Mul(op.Range(0, count, 1), cell_step), [1])
        distance = op.Sub(op.Mul(op.Range(0, side, 1), position_step), cells)
        inside = op.Mul(
            _to_float(op.Greater(op.Add(distance, position_step), 0)),
            _to_float(op.Less(distance, cell_step)),
        )
        matrices.append(op.Div(inside, op.ReduceSum(inside, [1])))
    return op.MatMul(op.MatMul(matrices[0], x), op.Transpose(matrices[1], perm=[1, 0]))


def _translate_pool_to_grid(x: Value, stride: int, cap: int | None) -> Value:
    if stride == 1 and cap is None:
        return x
    size = _count_cells(_get_size(x), stride)
    return _translate_pool(x, size if cap is None else op.Min(size, cap))


def _flatten(x: Value) -> Value:
    return op.Reshape(x, [0, 0, -1])


def _transpose(x: Value) -> Value:
    return op.Transpose(x, perm=[0, 2, 1])


def _translate_position_attention(q: Value, k: Value, v: Value) -> Value:
    weights = op.Softmax(op.MatMul(_transpose(_flatten(q)), _flatten(k)), axis=2)
    return op.Reshape(op.MatMul(_flatten(v), _transpose(weights)), op.Shape(v))


def _translate_channel_fusion(
    features: Value, attention: Value, weight: Value, bias: Value, beta: Value
) -> Value:
    guide, flat = _flatten(_translate_conv(attention, weight, bias, 1, 1, 1)), _flatten(features)
    pixel_count = _to_float(op.Gather(op.Shape(flat), 2))
    weights = op.Softmax(op.Div(op.MatMul(guide, _transpose(flat)), pixel_count), axis=2)
    context = op.Reshape(op.MatMul(weights, flat), op.Shape(features))
    return op.Add(features, op.Mul(context, beta))


def _translate_criss_cross(q: Value, k: Value, v: Value, depth: Value = None) -> Value:
    """As `derainops.reference.criss_cross_attention`."""
    height, width = (op.Gather(op.Shape(v), axis) for axis in (2, 3))
    rows = op.Unsqueeze(op.Range(0, height, 1), [1, 2])
    is_duplicate = op.Equal(op.Range(0, op.Add(height, width), 1), rows)

    def apply_softmax(logits: Value) -> Value:
        return op.Softmax(op.Where(is_duplicate, -torch.inf, logits), axis=3)

    def compute_weights(a: Value, b: Value) -> Value:
        lines = (op.Einsum(a, b, equation=x) for x in ("nchw,nciw->nhwi", "nchw,nchj->nhwj"))
        return apply_softmax(op.Concat(*lines, axis=3))

    weights = compute_weights(q, k)
    if depth is not None:
        weights = apply_softmax(op.Mul(weights, compute_weights(depth, depth)))
    boundary = op.Unsqueeze(height, [0])
    column = op.Slice(weights, [0], boundary, [3])
    row = op.Slice(weights, boundary, [2**31 - 1], [3])
    return op.Add(
        op.Einsum(column, v, equation="nhwi,nciw->nchw"),
        op.Einsum(row, v, equation="nhwj,nchj->nchw"),
    )


#: Keyed by an fx node's target: a function, or the name of a tensor method. Every value is float32.
TRANSLATIONS: dict[Any, Callable[..., Value]] = {
    getattr: lambda x, name: {"shape": op.Shape(x), "dtype": torch.float32}[name],
    operator.getitem: _translate_getitem,
    operator.add: op.Add,
    operator.sub: lambda x, y: op.Sub(x, float(y) if isinstance(y, int) else y),
    operator.mul: op.Mul,
    operator.neg: op.Neg,
    "add_": op.Add,
    "clamp": lambda x, low, high: op.Clip(x, float(low), float(high)),
    "contiguous": lambda x, memory_format: x,
    "expand_as": lambda x, other: op.Expand(x, op.Shape(other)),
    "sigmoid": op.Sigmoid,
    "square": lambda x: op.Mul(x, x),
    "to": lambda x, dtype: x,
    torch.addcmul: lambda x, a, b: op.Add(x, op.Mul(a, b)),
    torch.cat: lambda values, axis: op.Concat(*values, axis=axis),
    torch.sigmoid: op.Sigmoid,
    F.relu: lambda x, inplace: op.Relu(x),
    F.conv2d: _translate_conv,
    F.conv_transpose2d: _translate_conv_transpose,
    _apply_epilogue: _translate_epilogue,
    derainops.conv2d: _translate_fused_conv,
    derainops.criss_cross_attention: _translate_criss_cross,
    position_attention: _translate_position_attention,
    fuse_with_convolved_guide: _translate_channel_fusion,
    resampling.crop_like: lambda x, other: op.Slice(x, [0, 0], _get_size(other), [2, 3]),
    resampling.pad_to_multiple: _translate_pad,
    resampling.pool_by: lambda x, n: _translate_pool(x, _count_cells(_get_size(x), n), n),
    resampling.pool_to: _translate_pool,
    resampling.pool_to_grid: _translate_pool_to_grid,
    resampling.resize: _translate_resize,
    resampling.shuffle_pixels: lambda x: op.DepthToSpace(x, blocksize=2, mode="CRD"),
}
