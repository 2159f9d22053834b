"""The references against the papers' equations, in closed form or pixel by pixel."""

import math

import torch
from torch.testing import assert_close

from derainops import reference


def test_irnn_along_a_row():
    x = torch.tensor([1.0, -3.0, 2.0]).view(1, 1, 1, 3)
    weight, bias = torch.tensor([[9], [0.5], [9], [-1]]), torch.tensor([[9], [3], [9], [6.0]])
    up, right, down, left = reference.irnn(x, weight, bias)[0, :, 0].tolist()
    assert up == down == [1, 0, 2]
    assert right == [1, 0.5, 5.25]
    assert left == [6, 1, 2]


def test_irnn_along_a_column():
    x = torch.tensor([1.0, 2.0, 4.0]).view(1, 1, 3, 1)
    up, _, down, _ = reference.irnn(x, torch.ones(4, 1))[0, :, :, 0].tolist()
    assert (up, down) == ([7, 6, 4], [1, 3, 7])


def test_criss_cross_counts_each_pixel_once():
    v = torch.tensor([[3.0, 6.0], [9.0, 0.0]]).view(1, 1, 2, 2)
    out = reference.criss_cross_attention(0 * v, v, v)
    assert_close(out[0, 0], torch.tensor([[6.0, 3.0], [4.0, 5.0]]))


def test_criss_cross_pixel_by_pixel():
    q, k, v = torch.randn(3, 1, 2, 3, 4, dtype=torch.float64)
    depth = torch.randn(1, 1, 3, 4, dtype=torch.float64)
    plain, guided = (reference.criss_cross_attention(q, k, v, d, scale=0.5) for d in (None, depth))
    for y in range(3):
        for x in range(4):
            cross = [(i, j) for i in range(3) for j in range(4) if i == y or j == x]
            keys, values, depths = (
                torch.stack([t[0, :, i, j] for i, j in cross]) for t in (k, v, depth)
            )
            feature_weights = (0.5 * keys @ q[0, :, y, x]).softmax(0)
            depth_weights = (depths @ depth[0, :, y, x]).softmax(0)
            assert_close(plain[0, :, y, x], feature_weights @ values)
            assert_close(guided[0, :, y, x], (feature_weights * depth_weights).softmax(0) @ values)


def test_channel_fusion_takes_its_softmax_over_the_features():
    features = torch.tensor([1.0, 2.0]).view(1, 2, 1, 1)
    guide = torch.tensor([math.log(3), 0]).view(1, 2, 1, 1)
    out = reference.channel_fusion(features, guide, torch.tensor(2.0))
    assert_close(out.flatten(), torch.tensor([1 + 2 * (1 / 4 + 3 / 4 * 2), 2 + 2 * 1.5]))
