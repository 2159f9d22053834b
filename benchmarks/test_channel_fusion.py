import torch

import derainops
from benchmarks.harness import DEVICE, benchmark_call, parametrize_cases

SMALL, PAPER, FULL_HD_HALF = (
    (1, 32, 32, 32),
    (4 if DEVICE == "cuda" else 1, 128, 256, 512),
    (1, 64, 540, 960),
)


@parametrize_cases(SMALL, PAPER, FULL_HD_HALF, compiled=[PAPER, FULL_HD_HALF])
def test_layer(benchmark, case):
    batch, channels, *size = case[0]
    layer = derainops.ChannelFusion(channels)
    torch.nn.init.ones_(layer.beta)
    benchmark_call(benchmark, "ChannelFusion", case, layer, [case[0], (batch, 1, *size)])


@parametrize_cases(SMALL, PAPER, compiled=[PAPER])
def test_function(benchmark, case):
    def fuse(features, guide, beta):
        return derainops.channel_fusion(features, guide, beta, scale=1e-3)

    benchmark_call(benchmark, "channel_fusion", case, fuse, [case[0], case[0], (1,)])
