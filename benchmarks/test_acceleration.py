"""`accelerate_model` on networks written in plain PyTorch."""

import pytest
import torch

import derainops
from benchmarks.baselines import IMPLEMENTATIONS, get_tolerance, load_onnx_model
from benchmarks.harness import DEVICE, assert_results_match, record_benchmark, use_implementation
from benchmarks.networks import NETWORKS

IMAGE_SIZE, CROP_SIZE, BATCH_SIZE = (400, 600), 96, 4


def create_network(name):
    torch.manual_seed(0)
    return NETWORKS[name]().to(DEVICE)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_inference(benchmark, name, implementation, tmp_path_factory):
    model = create_network(name).eval()
    image = torch.rand(1, 3, *IMAGE_SIZE, device=DEVICE)

    def export_model():
        path = tmp_path_factory.getbasetemp() / f"{name}.onnx"
        if not path.exists():
            torch.onnx.export(model, (image,), path, verbose=False)
        return path

    # Every baseline is checked against our result, which checks ours too.
    accelerated = derainops.accelerate_model(create_network(name).eval())
    expected = accelerated(image)
    with use_implementation(implementation), torch._inductor.config.patch(freezing=True):
        run = accelerated if implementation == "derainops" else model
        if implementation == "compiled":
            run = torch.compile(model)
        elif implementation in ("onnxruntime", "openvino"):
            run = load_onnx_model(implementation, export_model)
        assert_results_match(run(image), expected, get_tolerance(implementation))
        workload = f"accelerate_model: {name} {IMAGE_SIZE[0]}×{IMAGE_SIZE[1]}, inference"
        record_benchmark(benchmark, workload, implementation, lambda: run(image))


@pytest.mark.parametrize("implementation", ["derainops", "eager"])
@pytest.mark.parametrize("name", NETWORKS)
def test_training_step(benchmark, name, implementation):
    model = create_network(name)
    if implementation == "derainops":
        derainops.accelerate_model(model)
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)
    rainy, clean = torch.rand(2, BATCH_SIZE, 3, CROP_SIZE, CROP_SIZE, device=DEVICE)

    def run_step():
        optimizer.zero_grad()
        loss = (model(rainy) - clean).abs().mean()
        loss.backward()
        optimizer.step()
        return loss

    assert run_step().isfinite()
    workload = f"accelerate_model: {name} {BATCH_SIZE}×{CROP_SIZE}×{CROP_SIZE}, training step"
    record_benchmark(benchmark, workload, implementation, run_step)
