"""One step of a generator: forward, backward and Adam."""

import pytest
import torch

import derainmodels
from benchmarks.harness import DEVICE, record_benchmark, use_implementation


@pytest.mark.parametrize("implementation", ["derainops", "eager", "compiled"])
@pytest.mark.parametrize(
    ("name", "batch", "size"), [("semi-raingan-lite", 8, 128), ("semi-raingan", 1, 256)]
)
def test_step(benchmark, name, batch, size, implementation, use_irnn_kernel_when_compiling):
    model = derainmodels.create(name).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)
    rainy, clean = torch.rand(2, batch, 3, size, size, device=DEVICE)
    if implementation == "compiled":
        use_irnn_kernel_when_compiling()
    with use_implementation(implementation):
        call = torch.compile(model) if implementation == "compiled" else model

        def step():
            optimizer.zero_grad()
            loss = (call(rainy) - clean).abs().mean()
            loss.backward()
            optimizer.step()
            return loss

        assert step().isfinite()
        record_benchmark(
            benchmark, f"{name} {batch}×{size}×{size}, training step", implementation, step
        )
