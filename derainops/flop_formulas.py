"""Formulas for `torch.utils.flop_counter`, registered when that module is imported.

Each gives what the counter gives for the op's reference: two operations for each multiply-add of
a matrix product or convolution, and none for elementwise work such as the IRNN's.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

type Shape = Sequence[int]
#: A product's multiply-adds, and for each operand the indices of the arguments it depends on.
type Product = tuple[int, Sequence[int], Sequence[int]]


def _list_conv2d_products(result: Shape, x: Shape, weight: Shape, *_: Any) -> list[Product]:
    return [(prod(result) * prod(weight[1:]), [0], [1])]


def _list_criss_cross_products(
    result: Shape, q: Shape, k: Shape, v: Shape, depth: Shape | None, *_: Any
) -> list[Product]:
    key_count = v[2] + v[3]
    return [(prod(q) * key_count, [0], [1]), (prod(v) * key_count, [0, 1, 3], [2])]


def _list_position_attention_products(
    result: Shape, q: Shape, k: Shape, v: Shape, *_: Any
) -> list[Product]:
    key_count = v[2] * v[3]
    return [(prod(q) * key_count, [0], [1]), (prod(v) * key_count, [0, 1], [2])]


def _list_channel_fusion_products(
    result: Shape, features: Shape, guide: Shape, beta: Shape, projection: Shape | None, *_: Any
) -> list[Product]:
    mixing = prod(features) * features[1]
    products: list[Product] = [(mixing, [1, 3], [0]), (mixing, [0, 1, 3], [0])]
    if projection is not None:
        products.append((prod(features) * guide[1], [3], [1]))
    return products


def _register_formulas(name: str, list_products: Callable[..., list[Product]]) -> None:
    @register_flop_formula(getattr(torch.ops.derainops, name))
    def count_forward_flops(*arguments: Any, out_shape: Sequence[Shape]) -> int:
        return 2 * sum(count for count, _, _ in list_products(out_shape[0], *arguments))

    @register_flop_formula(getattr(torch.ops.derainops, f"{name}_backward"))
    def count_backward_flops(
        grad: Shape, result: Any, saved: Any, mask: list[bool], *arguments: Any, out_shape: Any
    ) -> int:
        # The gradient of each operand that needs one is a product of the same size.
        return 2 * sum(
            count * sum(any(mask[index] for index in operand) for operand in operands)
            for count, *operands in list_products(grad, *arguments)
        )


_register_formulas("irnn", lambda *shapes: [])
_register_formulas("conv2d", _list_conv2d_products)
_register_formulas("criss_cross_attention", _list_criss_cross_products)
_register_formulas("position_attention", _list_position_attention_products)
_register_formulas("channel_fusion", _list_channel_fusion_products)
