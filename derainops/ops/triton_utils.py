"""Launch, precision and memory access helpers that all Triton kernels share."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from derainops.backends.triton import INTERPRETED

type Grid = int | Callable[[dict[str, Any]], int]

_HALF_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}

# Without a limit, ptxas spills registers to fit one more program on a multiprocessor.
_REGISTER_LIMIT: dict[str, Any] = {} if torch.version.hip else {"maxnreg": 255}


def autotune(configs: list[dict[str, int]], key: list[str]) -> Callable[[Any], Any]:
    """`triton.autotune`, cached on disk. The interpreter takes the first of `configs`.

    All `configs` must add in the same order, so that the choice never changes a result.
    """
    candidates = [
        triton.Config(
            {name: value for name, value in config.items() if name.isupper()},
            **{name: value for name, value in config.items() if name.islower()},
            **_REGISTER_LIMIT,
        )
        for config in (configs[:1] if INTERPRETED else configs)
    ]
    return triton.autotune(candidates, key, cache_results=True, do_bench=_time_briefly)


def _time_briefly(run: Callable[[], None], quantiles: Any) -> Any:
    return triton.testing.do_bench(run, warmup=1, rep=5, quantiles=quantiles)


def launch(kernel: Any, grid: Grid, **arguments: Any) -> None:
    """Run `kernel` on `grid` programs, passing the dtype of its offsets as `INDEX`."""
    tensors = (x[0] if isinstance(x, tuple) else x for x in arguments.values())
    extent = max(
        x.untyped_storage().nbytes() // x.itemsize for x in tensors if isinstance(x, Tensor)
    )
    # 64-bit offsets take twice the registers, so only tensors that need them use them.
    arguments["INDEX"] = tl.int32 if extent < 2**31 else tl.int64
    if not isinstance(kernel, triton.runtime.Autotuner):
        arguments |= _REGISTER_LIMIT
    # One grid axis, because the other two end at 65,535.
    run_kernel(
        kernel,
        (grid,) if isinstance(grid, int) else lambda config: (grid(config),),
        arguments | {"enable_fp_fusion": True},
    )


def run_kernel(kernel: Any, grid: Any, arguments: dict[str, Any]) -> None:
    kernel[grid](**arguments)


def ceil_divide(count: int, size: int) -> int:
    """`triton.cdiv` without the microseconds that its wrapper takes on the host."""
    return -(-count // size)


def get_block_size(count: int, maximum: int) -> int:
    """The power of two that covers `count`, between the 16 that `tl.dot` needs and `maximum`."""
    return min(max(16, 1 << (count - 1).bit_length()), maximum)


def with_strides(x: Tensor | None) -> tuple[Tensor, tuple[int, ...]] | None:
    """A tensor as the kernels take it."""
    return None if x is None else (x, x.stride())


def get_dot_precision(dtype: torch.dtype, wide_range: bool = False) -> tuple[Any, str]:
    """The operand dtype and `input_precision` of `dot` for tensors of `dtype`.

    With `wide_range`, operands may be outside float16's range.
    """
    if dtype == torch.float32:
        if torch.backends.cuda.matmul.fp32_precision == "tf32":
            return tl.float32, "tf32"
        # Three TF32 products are as accurate as one in float32, and run on tensor cores.
        return tl.float32, "ieee" if torch.version.hip else "tf32x3"
    # The interpreter's bfloat16 arithmetic is wrong.
    if INTERPRETED or (wide_range and dtype == torch.float16):
        return tl.float32, "tf32"
    return _HALF_DTYPES[dtype], "ieee"


@triton.jit
def dot(
    a: tl.tensor, b: tl.tensor, total: tl.tensor, OPERAND: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    return tl.dot(a.to(OPERAND), b.to(OPERAND), total, input_precision=PRECISION)


@triton.jit
def load_float32(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def split_program(program: tl.tensor, count: int, SIZE: tl.constexpr) -> tl.tuple:
    """The block of `SIZE` indices below `count` that `program` selects, and the quotient."""
    block_count = tl.cdiv(count, SIZE)
    return program % block_count * SIZE + tl.arange(0, SIZE), program // block_count
