"""Whole models, in inference."""

import pytest
import torch

import derainmodels
import derainops
from benchmarks.baselines import IMPLEMENTATIONS, get_tolerance, load_onnx_model
from benchmarks.harness import DEVICE, assert_results_match, record_benchmark, use_implementation
from derainmodels.runtime.onnx_export import export_onnx
from tests.samples import set_nonzero_gates

SMALL = (32, 32)
SIZES = {
    "semi-raingan": [SMALL, (512, 1024)],
    "dr-net": [SMALL, (480, 480), (337, 543)],
    "semi-raingan-lite": [SMALL, (320, 480), (1080, 1920)],
}
CASES = [
    (name, size, implementation)
    for name, sizes in SIZES.items()
    for size in sizes
    for implementation in (IMPLEMENTATIONS[:2] if size == SMALL else IMPLEMENTATIONS)
]


def create_model(name):
    torch.manual_seed(0)
    return set_nonzero_gates(derainmodels.create(name)).eval().to(DEVICE)


@pytest.mark.parametrize(("name", "size", "implementation"), CASES, ids=str)
@torch.no_grad()
def test_inference(
    benchmark, name, size, implementation, use_irnn_kernel_when_compiling, tmp_path_factory
):
    model, image = create_model(name), torch.rand(1, 3, *size, device=DEVICE)

    def export_model():
        path = tmp_path_factory.getbasetemp() / f"{name}-{size[0]}x{size[1]}.onnx"
        if not path.exists():
            export_onnx(create_model(name), path, size=size)
        return path

    # Every baseline is checked against our result, which checks ours too.
    expected = model(image)
    with use_implementation(implementation), torch._inductor.config.patch(freezing=True):
        run = model
        if implementation == "compiled":
            use_irnn_kernel_when_compiling()
            run = torch.compile(model)
        elif implementation in ("onnxruntime", "openvino"):
            run = load_onnx_model(implementation, export_model)
        assert_results_match(run(image), expected, get_tolerance(implementation))
        workload = f"{name} {size[0]}×{size[1]}, inference"
        record_benchmark(benchmark, workload, implementation, lambda: run(image))


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize(("name", "size"), [("semi-raingan", (512, 1024)), ("dr-net", (480, 480))])
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS[:2])
@torch.no_grad()
def test_bfloat16(benchmark, name, size, implementation):
    model, clean = create_model(name), torch.rand(1, 3, *size, device=DEVICE)
    image = (clean + 0.05 * torch.randn_like(clean)).clamp(0, 1)
    with derainops.backend("reference"):
        score = derainmodels.metrics.psnr(model(image), clean)
    with use_implementation(implementation), torch.autocast(DEVICE, torch.bfloat16):
        assert (derainmodels.metrics.psnr(model(image), clean) - score).abs() < 0.05
        record_benchmark(
            benchmark, f"{name} {size[0]}×{size[1]}, bfloat16", implementation, lambda: model(image)
        )
