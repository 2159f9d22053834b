"""Numerical edge cases: cancellation, overflow, NaN, large offsets and determinism."""

import pytest
import torch

import derainops
from tests.ops.harness import (
    OPS_BY_NAME,
    compute_relative_error,
    force_backend,
    get_device,
    is_interpreted,
    parametrize_ops,
    run_with_gradients,
)


def compute_cross_mean(v):
    return (v.sum(2, keepdim=True) + v.sum(3, keepdim=True) - v) / (sum(v.shape[2:]) - 1)


def compute_deviation_error(result, tensors):
    exact = [x.double() for x in tensors]
    mean = compute_cross_mean(exact[2])
    return compute_relative_error(
        result.cpu().double() - mean, OPS_BY_NAME["criss-cross-depth"].run_reference(*exact) - mean
    )


@parametrize_ops("criss-cross-depth")
@pytest.mark.parametrize("side", [5, 40])
def test_depth_guided_attention_deviation_from_mean(op, backend, side):
    tensors = [
        x.float() for x in op.make_inputs(1, 8, 3 if is_interpreted(backend) else side, side)
    ]
    tensors[3] = torch.rand_like(tensors[3])
    with force_backend(backend):
        assert (
            compute_deviation_error(op(*(x.to(get_device(backend)) for x in tensors)), tensors)
            < 1e-3
        )
    assert compute_deviation_error(compute_cross_mean(tensors[2]), tensors) > 0.9, (
        "the plain mean has to fail"
    )


@parametrize_ops("criss-cross", "criss-cross-depth", "fusion")
def test_huge_logits_stay_finite(op, backend):
    tensors = [x.float().to(get_device(backend)) for x in op.make_inputs(1, 4, 3, 5)]
    tensors[1] *= 1e9
    with force_backend(backend):
        actual = run_with_gradients(op, tensors, torch.ones_like(tensors[op.layout_index]))
    assert all(x.isfinite().all() for x in actual)


@parametrize_ops("criss-cross", "criss-cross-depth", "fusion")
def test_float16_sums_do_not_overflow(op, backend):
    # The interpreter overflows the same sums with large values on few pixels.
    shape, value = ((1, 8, 2, 5), 2e4) if is_interpreted(backend) else ((1, 8, 256, 256), 1)
    tensors = [
        torch.full_like(x, value if x.dim() == 4 else 1).half() for x in op.make_inputs(*shape)
    ]
    with force_backend(backend):
        result = op(*(x.to(get_device(backend)) for x in tensors))
    assert (
        compute_relative_error(
            result, torch.full(shape, value * (2.0 if op.name == "fusion" else 1.0))
        )
        < 2e-3
    )


@parametrize_ops()
def test_nan_propagates(op, backend):
    shape = (2, 2, 2, 3)
    for index, argument in enumerate(op.make_inputs(*shape)):
        tensors = [x.float() for x in op.make_inputs(*shape)]
        tensors[index].view(-1)[4 % argument.numel()] = torch.nan
        with force_backend(backend):
            actual = op(*(x.to(get_device(backend)) for x in tensors)).cpu().isnan()
        expected = op.run_reference(*tensors).isnan()
        assert expected.any()
        assert actual[expected].all()
        if argument.dim() == 4 and not (op.name.startswith("conv") and index == 1):
            assert not actual[1].any(), "it spread to another image"


@parametrize_ops("criss-cross")
def test_q_k_and_v_as_slices_of_one_tensor(op, backend):
    packed = torch.randn(1, 7, 3, 5, device=get_device(backend))
    grad = torch.randn(1, 5, 3, 5)
    expected = run_with_gradients(
        lambda x: op.run_reference(*x.split([1, 1, 5], 1)), [packed.cpu().double()], grad
    )
    with force_backend(backend):
        actual = run_with_gradients(lambda x: op(*x.split([1, 1, 5], 1)), [packed], grad)
    assert max(map(compute_relative_error, actual, expected)) < 1e-5


@parametrize_ops("irnn", "criss-cross-depth", "fusion")
def test_offsets_beyond_int32(op, backend):
    device = get_device(backend)
    dtype = torch.float32 if backend.startswith("cpu") else torch.float16
    tensors = [x.to(device, dtype) for x in op.make_inputs(1, 3, 2, 3)]
    # Only the pages that are touched take up memory.
    strided = torch.empty(2**31 + 64, dtype=dtype, device=device).as_strided(
        (1, 3, 2, 3), (0, 2**30 + 8, 3, 1)
    )
    expected = op.run_reference(*(x.double() for x in tensors))
    tensors[op.layout_index] = strided.copy_(tensors[op.layout_index])
    with derainops.backend(backend.split("-")[0]):
        assert compute_relative_error(op(*tensors), expected) < 4e-3


@parametrize_ops()
def test_gradients_are_deterministic_and_independent(op, backend):
    shape = (1, 2, 2, 3) if is_interpreted(backend) else (2, 20, 40, 50)
    tensors = [x.float().to(get_device(backend)) for x in op.make_inputs(*shape)]
    with force_backend(backend):
        grad = torch.randn_like(op(*tensors))
        for index, together in enumerate(run_with_gradients(op, tensors, grad)[1:]):
            some = [x.detach().requires_grad_(i == index) for i, x in enumerate(tensors)]
            assert torch.equal(torch.autograd.grad(op(*some), some[index], grad)[0], together)
