import pytest

import derainops
from benchmarks.harness import DEVICE, benchmark_call, parametrize_cases

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU this layer is torch's")


@parametrize_cases((1, 8, 32, 32), (1, 32, 32, 32), (1, 128, 128, 256), (1, 32, 540, 960))
def test_3x3(benchmark, case):
    channels = case[0][1]
    benchmark_call(
        benchmark, "Conv2d 3×3", case, derainops.Conv2d(channels, channels, 3, padding=1), [case[0]]
    )


@parametrize_cases((1, 64, 32, 32), (1, 64, 240, 240))
def test_5x5(benchmark, case):
    benchmark_call(benchmark, "Conv2d 5×5", case, derainops.Conv2d(64, 64, 5, padding=2), [case[0]])
