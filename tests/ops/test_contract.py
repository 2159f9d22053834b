"""Op × backend × dtype × layout, against the float64 reference."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.harness import (
    DTYPES,
    LAYOUTS,
    check_against_reference,
    force_backend,
    get_backend_name,
    is_interpreted,
    parametrize_ops,
)

# Either side of every vector width and block size.
SIZES = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 47, 49])
SHAPES = st.tuples(st.integers(1, 3), SIZES | st.just(65), SIZES, SIZES)


@parametrize_ops()
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes_and_layouts(op, backend, dtype, layout):
    if dtype == torch.float64 and get_backend_name(backend) != "cpu":
        pytest.skip("float64 goes to the reference on a GPU")
    if (
        is_interpreted(backend)
        and (DTYPES.index(dtype) + LAYOUTS.index(layout)) % 2
        and dtype != DTYPES[0]
    ):
        pytest.skip("the interpreter is slow, so each half-precision type takes half the layouts")
    check_against_reference(
        op, backend, (2, 2, 2, 3) if is_interpreted(backend) else (2, 19, 11, 21), dtype, layout
    )


@parametrize_ops()
def test_shapes(op, backend):
    is_slow = is_interpreted(backend)
    small = st.tuples(st.just(1), SIZES.filter(lambda c: c < 10), st.integers(1, 3), SIZES)

    @settings(max_examples=settings().max_examples // (4 if is_slow else 1))
    @given(small if is_slow else SHAPES, st.sampled_from(LAYOUTS))
    def check_shape(shape, layout):
        check_against_reference(op, backend, shape, layout=layout)

    check_shape()


@parametrize_ops()
@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (1, 6, 1, 129), (1, 2, 129, 1)], ids=str)
def test_single_lines(op, backend, shape, layout):
    if is_interpreted(backend) and max(shape) > 1:
        if (layout == "contiguous") != (shape[3] > 1):
            pytest.skip("the interpreter is slow, so each axis takes one layout")
        shape = tuple(35 if size == 129 else size for size in shape)
    check_against_reference(op, backend, shape, layout=layout)


@parametrize_ops()
@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("shape", [(1, 24, 97, 97), (3, 9, 5, 530), (1, 300, 7, 9)], ids=str)
def test_many_blocks_and_threads(op, backend, shape, layout):
    if is_interpreted(backend):
        if layout == "contiguous" or shape[1] != 300:
            pytest.skip("the interpreter is slow; it needs only several blocks of channels")
        shape = (1, 200, 2, 2) if "fusion" not in op.name else (2, 70, 9, 31)
    if op.name == "position":
        shape = (*shape[:2], min(shape[2], 23), min(shape[3], 27))  # Its reference is quadratic.
    thread_count = torch.get_num_threads()
    torch.set_num_threads(3 if get_backend_name(backend) == "cpu" else thread_count)
    try:
        check_against_reference(op, backend, shape, layout=layout)
    finally:
        torch.set_num_threads(thread_count)


@parametrize_ops(backend_names=["cpu"])
def test_gradcheck(op, backend):
    tensors = [x.requires_grad_() for x in op.make_inputs(2, 3, 4, 5)]
    with force_backend(backend):
        assert torch.autograd.gradcheck(op, tensors, fast_mode=True)
        assert torch.autograd.gradgradcheck(op, tensors, fast_mode=True)
