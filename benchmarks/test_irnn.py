import pytest
import torch

import derainops
from benchmarks.harness import DEVICE, benchmark_call, parametrize_cases, record_benchmark

SMALL = (1, 8, 32, 32)
HAS_GPU = DEVICE == "cuda"
LARGE = (
    [(4, 32, 256, 256), (1, 32, 512, 1024)] if HAS_GPU else [(4, 32, 128, 128), (1, 8, 1080, 1920)]
)


# torch.compile unrolls the reference's loop, which is feasible only for a small image.
@parametrize_cases(
    SMALL,
    *LARGE,
    compiled=[SMALL],
    extra_implementations=["cuda"] * (HAS_GPU and not derainops.backend_status()["cuda"]),
)
def test_irnn(benchmark, case):
    shape = case[0]
    benchmark_call(benchmark, "IRNN", case, derainops.irnn, [shape, (4, shape[1]), (4, shape[1])])


@pytest.mark.parametrize("shape", LARGE, ids=str)
def test_memory_bandwidth_bound(benchmark, shape):
    x = torch.randn(shape, device=DEVICE)
    workload = f"IRNN {'×'.join(map(str, shape))}, forward"
    record_benchmark(benchmark, workload, "cat", lambda: torch.cat([x] * 4, 1), "contiguous")
