"""Folding, precision, and the conditions for CUDA graph capture."""

import copy

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import derainmodels
from derainmodels import Derainer, DerainError
from derainmodels.models.blocks import BatchNorm
from derainmodels.models.registry import resolve_model
from derainmodels.models.semi_raingan.cfrn import DRCB
from derainmodels.runtime import cuda_graphs
from derainmodels.runtime.runner import ModelRunner
from tests.samples import EvenSizeNetwork, add_test_rain, create_tiny_model, load_photo


@pytest.mark.parametrize("name", ["semi-raingan-lite", "semi-raingan", "dr-net"])
def test_folding_keeps_the_result_and_leaves_the_module_unchanged(name):
    model, image = create_tiny_model(name), load_photo(37, 50)[None]
    for value in model.state_dict().values():
        if value.is_floating_point():
            value += 0.05 * torch.rand_like(value) - 0.025
    state = copy.deepcopy(model.state_dict())
    runner = ModelRunner(*resolve_model(model))
    assert not any(isinstance(layer, DRCB | BatchNorm) for layer in runner.module.modules())
    result, maps = runner(image)
    assert_close(result, model(image), atol=1e-5, rtol=0)
    if maps:
        assert_close(maps, model.forward_with_maps(image)[1], atol=1e-5, rtol=0)
    assert_close(model.state_dict(), state, atol=0, rtol=0)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["semi-raingan-lite", "dr-net", "custom"])
def test_half_precision_does_not_round_the_image(name, precision):
    model = EvenSizeNetwork() if name == "custom" else create_tiny_model(name)
    pixels = torch.randint(65536, (3, 20, 24)).to(torch.uint16)
    exact, lowered = (Derainer(model, precision=x) for x in ("float32", precision))
    assert not torch.equal(*(x.process_pixels(pixels).pixels for x in (exact, lowered)))
    for key, parameter in model.named_parameters():
        if key.startswith(("cfrn.head.", "head.", "up.")):
            parameter.data.zero_()
    assert torch.equal(Derainer(model, precision=precision).process_pixels(pixels).pixels, pixels)


def test_float16_stays_within_half_a_level():
    image = add_test_rain(load_photo(64, 80))
    results = [derainmodels.derain(image, scale=1, precision=x) for x in ("float16", "float32")]
    assert_close(*results, atol=0.5 / 255, rtol=0)


def test_the_callers_autocast_does_not_change_the_precision():
    derainer, image = Derainer(scale=1), load_photo()
    with torch.autocast("cpu"), torch.inference_mode():
        result = derainer.process_pixels(image).pixels
    assert torch.equal(result, derainer.process_pixels(image).pixels)


@pytest.mark.parametrize("model", ["semi-raingan-lite", "tests.samples:EvenSizeNetwork"])
def test_a_derainer_created_in_inference_mode_works_outside_it(model):
    with torch.inference_mode():
        derainer, image = Derainer(model, scale=1), load_photo(128, 160)
        result = derainer(image)
    assert torch.equal(derainer(image), result)


def test_a_nan_result_is_an_error():
    network = EvenSizeNetwork()
    network.norm.running_var.fill_(-1)
    with pytest.raises(DerainError, match="EvenSizeNetwork: returned NaN"):
        derainmodels.derain(torch.zeros(3, 8, 8, dtype=torch.uint8), model=network)


class RejectHostAccess(TorchDispatchMode):
    """Fails on whatever a CUDA graph cannot hold: reading a value, or touching host memory."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tags = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
        assert not any(tag in operator.tags for tag in tags), f"host access in {operator}"
        result = operator(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        assert not any(x.is_cpu for x in tensors), f"host access in {operator}"
        return result


def run_on_fake_device(derainer, shape, dtype, cmyk=False):
    # Fake tensors on the meta device take the branches of a GPU, and need no CUDA build.
    derainer.runner.module.to("meta")
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        pixels = torch.empty(shape, dtype=dtype, device="meta")
        with RejectHostAccess():
            result = derainer.derain_batch(pixels, cmyk, derainer.scale, 0.5)["pixels"]
    assert isinstance(result, FakeTensor)
    assert (result.shape, result.dtype) == (shape, dtype)


@pytest.mark.parametrize(
    ("name", "scale", "shape", "dtype", "cmyk"),
    [
        ("semi-raingan-lite", 1, (2, 3, 1080, 1920), torch.uint8, False),
        ("semi-raingan-lite", 1, (1, 4, 2001, 5001), torch.uint16, True),
        ("dr-net", (4, 1.5), (1, 1, 4100, 4200), torch.uint8, False),
    ],
)
def test_captured_code_never_synchronises(name, scale, shape, dtype, cmyk):
    derainer = Derainer(create_tiny_model(name), precision="float16", scale=scale)
    run_on_fake_device(derainer, shape, dtype, cmyk)


@pytest.mark.parametrize(
    "access", [lambda x: x.mean().item(), lambda x: torch.ones(1).to(x)], ids=["read", "upload"]
)
def test_the_synchronisation_check_detects_host_access(access):
    class Synchronising(nn.Module):
        def forward(self, image):
            return image * access(image)

    with pytest.raises(DerainError, match="host access"):
        run_on_fake_device(Derainer(Synchronising()), (1, 3, 8, 8), torch.uint8)


def test_the_graph_cache_captures_recurring_shapes_and_is_bounded(monkeypatch):
    captured_lengths = []

    def capture_graph(function, example):
        captured_lengths.append(len(example))
        return function

    monkeypatch.setattr(cuda_graphs, "CapturedGraph", capture_graph)
    cache, lengths = cuda_graphs.GraphCache(), range(cuda_graphs.MAX_GRAPH_COUNT + 1)
    for length in range(100, 200):
        cache.run(torch.mul, torch.ones(length), 2)
    assert not captured_lengths
    for _ in range(10):
        for length in lengths:
            assert cache.run(torch.mul, torch.ones(length), 3).sum() == 3 * length
    assert captured_lengths == list(lengths)
    assert len(cache.graphs) == cuda_graphs.MAX_GRAPH_COUNT
    assert cache.run(torch.mul, torch.ones(2), 5).sum() == 10


def test_a_failed_capture_falls_back_with_one_warning(monkeypatch):
    def fail_capture(function, example):
        raise RuntimeError("operation not permitted")

    monkeypatch.setattr(cuda_graphs, "CapturedGraph", fail_capture)
    cache = cuda_graphs.GraphCache()
    with pytest.warns(RuntimeWarning, match="capture failed.*not permitted") as caught:
        for length in (1, 2) * 5:
            assert cache.run(torch.mul, torch.ones(length), 3).sum() == 3 * length
    assert len(caught) == 1
