"""The layers load other projects' state dicts and compute what those modules do."""

import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import derainops
from derainops import reference

X, MAP = torch.randn(2, 16, 5, 7), torch.rand(2, 1, 5, 7)
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


def make_projections():
    widths = {"query": 2, "key": 2, "value": 16}
    state = {f"{name}_conv.weight": torch.randn(n, 16, 1, 1) / 4 for name, n in widths.items()}
    state |= {f"{name}_conv.bias": torch.randn(n) for name, n in widths.items()}
    return state, [
        F.conv2d(X, state[f"{name}_conv.weight"], state[f"{name}_conv.bias"]) for name in widths
    ]


LAYERS = {
    derainops.IRNN: (X,),
    derainops.CrissCrossAttention: (X,),
    derainops.PositionAttention: (X,),
    derainops.ChannelAttention: (X,),
    derainops.ChannelFusion: (X, MAP),
    derainops.DepthGuidedCrissCross: (X, MAP),
    partial(derainops.DepthGuidedCrissCross, mode="distance"): (X, MAP),
}
every_layer = pytest.mark.parametrize(("layer_type", "inputs"), LAYERS.items())


@every_layer
def test_constructor_accepts_device_and_dtype(layer_type, inputs):
    layer = layer_type(16, device="meta", dtype=torch.float64)
    assert {(x.device.type, x.dtype) for x in layer.parameters()} == {("meta", torch.float64)}


@pytest.mark.parametrize(
    ("layer_type", "keyword"),
    [
        (derainops.CrissCrossAttention, "in_dim"),
        (derainops.CrissCrossAttention, "in_channels"),
        (derainops.PositionAttention, "in_dim"),
        (derainops.ChannelAttention, "in_dim"),
        (derainops.IRNN, "in_channels"),
    ],
)
def test_constructor_accepts_original_argument_name(layer_type, keyword):
    assert layer_type(**{keyword: 16})(X).shape == layer_type(channels=16)(X).shape
    with pytest.raises(TypeError, match=f"{keyword} is an alias of channels"):
        layer_type(channels=16, **{keyword: 8})


def test_irnn_accepts_spanet_alpha():
    for layer in (derainops.IRNN(2, 0.25), derainops.IRNN(in_channels=2, alpha=0.25)):
        assert (layer.get_scan_parameters()[0] == 0.25).all()


@every_layer
def test_symbolic_trace_matches_layer(layer_type, inputs):
    layer = layer_type(16)
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, -0.3, 0.3)
    traced = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(layer)))
    for arguments in (inputs, [x[:1, :, :3] for x in inputs]):
        assert_close(traced(*arguments), layer(*arguments))


def test_symbolic_trace_of_user_module():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.same, self.strided = derainops.Conv2d(16, 16, 1), derainops.Conv2d(16, 16, 1, 9)

        def forward(self, x):
            x = self.same(derainops.criss_cross_attention(x, x, v=x), residual=x, relu=True)
            return self.strided(x, residual=x[..., :1, :1], relu=True)

    block = Block()
    assert torch.equal(torch.fx.symbolic_trace(block)(X), block(X))


@every_layer
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_layer_matches_reference_backend(layer_type, inputs, memory_format):
    layer = layer_type(16, dtype=torch.float64)
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, -0.3, 0.3)
    inputs = [x.to(torch.float64, memory_format=memory_format).requires_grad_() for x in inputs]

    def run_layer():
        result = layer(*inputs)
        assert result.is_contiguous(memory_format=memory_format)
        return result, torch.autograd.grad(result.sin().sum(), [*inputs, *layer.parameters()])

    actual = run_layer()
    with derainops.backend("reference"):
        assert_close(actual, run_layer())


def test_attention_layer_calls_hooked_and_replaced_projections(launched_kernels):
    layer = derainops.PositionAttention(16)
    nn.init.ones_(layer.gamma)
    assert not torch.equal(layer(X), X)
    assert "position_attention" in launched_kernels
    layer.value_conv.register_forward_hook(lambda module, args, output: 0 * output)
    assert torch.equal(layer(X), X)
    layer.value_conv = nn.Dropout(1)
    assert torch.equal(layer(X), X)


def test_irnn_loads_spanet():
    weight, bias, state = 2.2 * torch.rand(4, 16) - 1.1, torch.randn(4, 16), {}
    for name, w, b in zip(("up", "right", "down", "left"), weight, bias, strict=True):
        state |= {f"{name}_weight.weight": w.view(16, 1, 1, 1), f"{name}_weight.bias": b}
    assert weight.abs().max() > 1
    layer = derainops.IRNN(16)
    layer.load_state_dict(state)
    assert_close(layer(X), reference.irnn(X, weight, bias))


def test_clamped_irnn_weights_stay_bounded_and_receive_gradients():
    layer = derainops.IRNN(1, initial_weight=1.5, clamp_weights=True)
    result = layer(torch.ones(1, 1, 1, 1024))
    result.sum().backward()
    assert result.max() == 1024
    assert layer.right_weight.weight.grad > 0


@pytest.mark.parametrize(
    "gate", [{"gamma": torch.tensor([0.5])}, {"gamma.scale": torch.tensor(0.5)}]
)
def test_criss_cross_loads_ccnet_and_mmcv(gate):
    state, qkv = make_projections()
    model = nn.Sequential(derainops.CrissCrossAttention(16))
    assert torch.equal(model(X), X)
    model.load_state_dict({f"0.{name}": value for name, value in (state | gate).items()})
    assert_close(model(X), X + 0.5 * reference.criss_cross_attention(*qkv), **TOLERANCE)


def test_position_attention_loads_danet():
    state, qkv = make_projections()
    q, k, v = (x.flatten(2) for x in qkv)
    layer = derainops.PositionAttention(16)
    layer.load_state_dict(state | {"gamma": torch.tensor([0.5])})
    assert_close(layer(X), X + 0.5 * (v @ (q.mT @ k).softmax(-1).mT).view_as(X), **TOLERANCE)


def test_channel_attention_loads_danet():
    layer, flat = derainops.ChannelAttention(), X.flatten(2)
    layer.load_state_dict({"gamma": torch.tensor([0.5])})
    energy = flat @ flat.mT
    weights = (energy.amax(-1, keepdim=True) - energy).softmax(-1)
    assert_close(layer(X), X + 0.5 * (weights @ flat).view_as(X), **TOLERANCE)


def test_channel_fusion_layer_matches_op():
    layer = derainops.ChannelFusion(16)
    layer.beta.data.fill_(0.5)
    expected = reference.channel_fusion(X, layer.guide_conv(MAP), layer.beta, scale=1 / 35)
    results = layer(X, MAP), expected
    assert_close(*results)
    assert_close(
        *(torch.autograd.grad(x.square().sum(), list(layer.parameters())) for x in results),
        **TOLERANCE,
    )


def test_depth_guided_modes():
    state, (q, k, v) = make_projections()
    paper, distance = (derainops.DepthGuidedCrissCross(16, mode) for mode in ("paper", "distance"))
    paper.load_state_dict(state)
    assert_close(paper(X, MAP), X + reference.criss_cross_attention(q, k, v, MAP), **TOLERANCE)

    distance.load_state_dict(state | {"log_gamma": torch.tensor([3.0]).log()})
    q, k, v, depth = (x.flatten(2) for x in (q, k, v, MAP))
    y, x = torch.arange(35) // 7, torch.arange(35) % 7
    logits = (q.mT @ k - 3 * (depth.mT - depth) ** 2).where(
        (y[:, None] == y) | (x[:, None] == x), -torch.inf
    )
    assert_close(distance(X, MAP), X + (v @ logits.softmax(-1).mT).view_as(X), **TOLERANCE)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3},
        {"kernel_size": 3, "padding": "same", "dilation": 5},
        {"kernel_size": 5, "padding": "valid", "bias": False},
        {"kernel_size": 3, "padding": (7, 0)},
        {"kernel_size": 3, "padding": 1, "padding_mode": "reflect"},
        {"kernel_size": 3, "stride": 2},
        {"kernel_size": 3, "groups": 2},
        {"kernel_size": (3, 5)},
        {"kernel_size": 1},
    ],
    ids=str,
)
def test_conv2d_matches_torch(options, backend):
    torch_layer, fused_layer = nn.Conv2d(16, 12, **options), derainops.Conv2d(16, 12, **options)
    fused_layer.load_state_dict(torch_layer.state_dict())
    x = torch.randn(2, 16, 50, 38, requires_grad=True)
    with derainops.backend(backend):
        results = [layer(x).relu_() for layer in (fused_layer, torch_layer)]
        assert_close(*results, **TOLERANCE)
        assert_close(
            *(torch.autograd.grad(y.square().sum(), x) for y in results), atol=1e-3, rtol=1e-3
        )
        assert_close(fused_layer(x[0]), torch_layer(x[0]), **TOLERANCE)
        residual = torch.randn_like(results[0])
        assert_close(
            fused_layer(x, residual=residual, relu=True),
            (torch_layer(x) + residual).relu(),
            **TOLERANCE,
        )


def test_conv2d_uses_updated_weight():
    layer = derainops.Conv2d(16, 16, 3, bias=False)
    with torch.no_grad(), derainops.backend("cpu"):
        before = layer(X)
        layer.weight.data *= 2
        assert_close(layer(X), 2 * before)
