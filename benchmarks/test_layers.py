"""The layers that the other files do not time."""

import pytest
import torch

import derainops
from benchmarks.harness import benchmark_call, parametrize_cases

SMALL, MEDIUM, CCNET = (1, 32, 32, 32), (2, 256, 65, 65), (2, 512, 97, 97)
ATTENTION_LAYERS = (
    derainops.CrissCrossAttention,
    derainops.DepthGuidedCrissCross,
    derainops.ChannelAttention,
    derainops.PositionAttention,
)


@parametrize_cases(SMALL, MEDIUM)
def test_irnn_layer(benchmark, case):
    benchmark_call(benchmark, "IRNN layer", case, derainops.IRNN(case[0][1]), [case[0]])


@pytest.mark.parametrize("layer_type", ATTENTION_LAYERS)
@parametrize_cases(SMALL, MEDIUM, CCNET, compiled=[MEDIUM, CCNET])
def test_attention_layer(benchmark, layer_type, case):
    batch_size, channels, *size = shape = case[0]
    layer, shapes = layer_type(channels), [shape]
    if layer_type is derainops.DepthGuidedCrissCross:
        shapes.append((batch_size, 1, *size))
    else:
        torch.nn.init.constant_(layer.gamma, 0.5)
    benchmark_call(benchmark, layer_type.__name__, case, layer, shapes)
