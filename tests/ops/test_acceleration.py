"""`accelerate_model` changes a model's speed and nothing else."""

import copy
import ctypes
import pickle
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import to_dlpack
from torch.utils.flop_counter import FlopCounterMode

import derainops
from benchmarks.networks import DnCNN, ResNet, UNet
from derainops import reference
from derainops.acceleration import graph

X = torch.randn(2, 16, 44, 45)
TOLERANCE = {"atol": 2e-4, "rtol": 2e-4}
MEMORY_FORMATS = [torch.contiguous_format, torch.channels_last]


class Program(nn.Module):
    """Runs `function(self, x)`, which has two convolutions and a batch norm to use."""

    def __init__(self, function):
        super().__init__()
        self.first, self.second = (nn.Conv2d(16, 16, 3, padding=1) for _ in range(2))
        self.norm, self.function = nn.BatchNorm2d(16), function

    def forward(self, x):
        return self.function(self, x)


class ScaleInCustomFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x.view(-1) * 3).view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


def create_model_pair(model):
    """`model` in evaluation mode with random statistics, and an accelerated copy."""
    for module in model.eval().modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
    return model, derainops.accelerate_model(copy.deepcopy(model))


def assert_same_result(actual, expected):
    assert type(actual) is torch.Tensor
    assert actual.is_contiguous() == expected.is_contiguous()
    assert_close(actual, expected, **TOLERANCE)


def assert_same_gradients(model, accelerated, x):
    def compute_gradients(module):
        sources = [x.clone().requires_grad_(), *module.parameters()]
        loss = module(sources[0] * 1).sin().sum()
        gradients = torch.autograd.grad(loss, sources, materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in gradients])

    actual, expected = compute_gradients(accelerated), compute_gradients(model)
    # Rounding decides the gradient of a few ReLUs whose input is nearly 0.
    assert (actual - expected).norm() <= 5e-3 * expected.norm()


def run_residual_block(m, x):
    x = m.first(x)
    out = m.norm(m.second(x))
    out += x
    return F.relu(out, inplace=True)


def use_intermediate_twice(m, x):
    y = m.first(x)
    return m.second(F.relu(m.norm(y))) + y


def modify_input_after_convolution(m, x):
    y = m.first(x)
    z = m.second(y)
    return z + y.clone().sigmoid_() if torch.is_grad_enabled() else z + y.sigmoid_() + x.zero_()


def modify_operand_after_sum(m, x):
    y, z = m.first(x), m.second(x)
    total = y + z
    z.mul_(2).sigmoid_()
    y[:, :3] = 7
    return total * z + y


def modify_through_views(m, x):
    y = m.first(x)
    alias = y.detach()
    y.view(2, -1)[:, ::3].mul_(2)
    y.flatten(1)[0] += 1
    return m.second(y) + alias


def modify_weight_after_convolution(m, x):
    y = m.first(x)
    m.first.weight.data.neg_()
    result = y.relu()
    result.sum()
    m.first.weight.data.neg_()
    return result


def assign_data(m, x):
    y = m.first(x)
    y.data = y.data.round() * 0 + 1
    return m.second(y)


def branch_on_values(m, x):
    y = m.first(x)
    assert isinstance(y, torch.Tensor) and "tensor" in repr(y)
    return m.second(y) if y.abs().mean() > 0.1 and y.shape[2] % 2 == 0 else y


def read_memory(m, x):
    y, z, w = (m.first(x).detach() for _ in range(3))
    second_element = ctypes.c_float.from_address(w.data_ptr() + 4 * w.stride(3)).value
    return m.second(torch.from_numpy(y.numpy()) + copy.deepcopy(z) * second_element)


def call_other_convolutions(m, x):
    y, weight = m.first(x), m.second.weight
    y = F.conv2d(F.pad(y, (1, 1, 1, 1), "reflect"), weight, None, stride=2).relu()
    y = F.conv2d(y, weight[:, :1], m.second.bias, padding=2, dilation=2, groups=16)
    return F.conv_transpose2d(y, weight, stride=2)


def upsample_and_add(m, x):
    y = m.first(x)
    weight = m.second.weight[..., :2]
    skip = F.interpolate(y, scale_factor=(3, 2))
    return F.relu(m.norm(F.conv_transpose2d(y, weight, m.second.bias, stride=(3, 2))) + skip)


def resample(m, x):
    y = F.interpolate(F.max_pool2d(m.first(x), 2), scale_factor=2, mode="bilinear")
    y = F.pixel_shuffle(F.group_norm(torch.cat([y, F.gelu(y)], 1), 4), 2)
    return y * F.adaptive_avg_pool2d(y, 1).view(2, -1, 1, 1) * (y > 100).logical_not()


PROGRAMS = {
    function.__name__: function
    for function in (
        *(run_residual_block, use_intermediate_twice, branch_on_values, call_other_convolutions),
        *(modify_input_after_convolution, modify_operand_after_sum, modify_through_views),
        *(modify_weight_after_convolution, assign_data, read_memory, resample, upsample_and_add),
    )
} | {
    "unsqueeze_in_place": lambda m, x: m.first(x).unsqueeze_(0).transpose_(1, 2) * 1,
    "add_with_alpha": lambda m, x: torch.add(y := m.first(x), m.second(y), alpha=0.5),
    "add_to_itself": lambda m, x: F.leaky_relu((y := m.first(x)) + y, 0.3) * 0.5,
    "add_transposed": lambda m, x: x.mT.contiguous().mT + m.first(x),
    "convert": lambda m, x: m.first(x).double().contiguous(memory_format=torch.channels_last),
    "custom_function": lambda m, x: m.second(ScaleInCustomFunction.apply(m.first(x).contiguous())),
    "checkpoint": lambda m, x: checkpoint(run_residual_block, m, x, use_reentrant=False),
    "checkpoint_lazy_input": lambda m, x: (
        checkpoint(run_residual_block, m, y := m.first(x), use_reentrant=False) + y.mT.mT
    ),
    "attention": lambda m, x: derainops.criss_cross_attention(y := m.first(x), y, m.second(y)),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("memory_format", MEMORY_FORMATS, ids=str)
def test_program_keeps_results_and_gradients(name, memory_format):
    if name == "modify_through_views" and memory_format == torch.channels_last:
        pytest.skip("its view requires a contiguous tensor")
    model, accelerated = create_model_pair(Program(PROGRAMS[name]))
    x = X.contiguous(memory_format=memory_format)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same_result(accelerated(x.clone()), model(x.clone()))
    assert_same_gradients(model, accelerated, x)


# Each takes the model and two earlier values.
INSTRUCTIONS = [
    lambda m, a, b: m.second(a),
    lambda m, a, b: m.norm(a),
    lambda m, a, b: a + b,
    lambda m, a, b: a.add_(b),
    lambda m, a, b: a * -0.5,
    lambda m, a, b: a.mul_(0.5),
    lambda m, a, b: a.relu(),
    lambda m, a, b: a.relu_(),
    lambda m, a, b: F.leaky_relu_(a, 0.1),
    lambda m, a, b: a.tanh_(),
    lambda m, a, b: a.detach(),
    lambda m, a, b: a.view(-1).neg_().view_as(a),
]
REGISTER = st.integers(0, 2)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(INSTRUCTIONS), REGISTER, REGISTER, REGISTER), min_size=4))
@torch.no_grad()
def test_random_program_keeps_results_and_runs_each_convolution_once(instructions):
    def run_instructions(m, x):
        registers = [m.first(x) for _ in range(3)]
        for instruction, target, a, b in instructions:
            registers[target] = instruction(m, registers[a], registers[b])
        return torch.stack(registers)

    model, accelerated = create_model_pair(Program(run_instructions))
    with mock.patch.object(graph, "conv2d", wraps=graph.conv2d) as conv2d:
        assert_same_result(accelerated(X), model(X))
    assert conv2d.call_count <= 3 + sum(x[0] is INSTRUCTIONS[0] for x in instructions)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_residual_block_is_one_fused_channels_last_convolution(mode, launched_kernels):
    _, accelerated = create_model_pair(Program(run_residual_block))
    with (
        mode(),
        mock.patch.object(graph, "conv2d", wraps=graph.conv2d) as conv2d,
        mock.patch.object(graph.Affine, "run") as unfused_batch_norm,
    ):
        accelerated(X)
    assert launched_kernels == ["copy_image", "conv2d", "conv2d", "copy_image"]
    (x, *_), options = conv2d.call_args
    assert x.is_contiguous(memory_format=torch.channels_last)
    assert options["relu"] and options["residual"] is not None
    unfused_batch_norm.assert_not_called()


@pytest.mark.parametrize(
    "create_network", [lambda: UNet((24, 48)), lambda: DnCNN(24, 4), lambda: ResNet(24, 2)]
)
def test_network_trains_and_then_evaluates(create_network, launched_kernels):
    models = model, accelerated = create_model_pair(create_network())
    x = torch.rand(2, 3, 35, 38)
    assert_same_gradients(model.train(), accelerated.train(), x)
    assert "conv2d_backward" in launched_kernels
    for module in models:
        module(x).square().mean().backward()
        assert all(type(parameter.grad) is torch.Tensor for parameter in module.parameters())
        torch.optim.SGD(module.parameters(), 0.01).step()
    assert_close(accelerated.state_dict(), model.state_dict(), **TOLERANCE)
    with torch.no_grad():
        assert_same_result(accelerated.eval()(x), model.eval()(x))


@torch.no_grad()
def test_changed_parameters_take_effect():
    models = model, accelerated = create_model_pair(Program(run_residual_block))
    accelerated(X)
    for module in models:
        module.second.weight.data[3] *= -2
        module.norm.running_mean.data += 1
    assert_same_result(accelerated(X), model(X))


@torch.no_grad()
def test_hooks_and_submodules_see_unfused_values():
    def collect_activations(module):
        activations = []
        module.second.register_forward_hook(lambda _, args, output: activations.append(output))
        return module(X), activations[0], module.first(X)

    actual, expected = map(
        collect_activations, create_model_pair(Program(run_residual_block))[::-1]
    )
    assert_close(actual, expected, **TOLERANCE)
    assert type(actual[2]) is torch.Tensor


@torch.no_grad()
def test_nested_outputs_are_plain_tensors():
    _, accelerated = create_model_pair(Program(lambda m, x: {"maps": [m.first(x), None]}))
    assert type(accelerated(X)["maps"][0]) is torch.Tensor


def test_reentrant_checkpoint_and_input_gradient():
    def compute_gradients(module):
        x = X.clone().requires_grad_()
        module(x).sin().sum().backward()
        assert type(x.grad) is torch.Tensor
        return x.grad, module.second.weight.grad / 100

    def run_checkpoint(m, x):
        return m.first(checkpoint(m.second, m.first(x), use_reentrant=True) + x)

    assert_close(*map(compute_gradients, create_model_pair(Program(run_checkpoint))), **TOLERANCE)


@torch.no_grad()
def test_native_code_cannot_read_deferred_memory():
    def export_capsules(m, x):
        assert_close(torch.from_dlpack(to_dlpack((y := m.first(x)).view_as(y))), y)
        with pytest.raises(RuntimeError, match="data pointer"):
            torch.Tensor.data_ptr(m.first(x))
        return y

    create_model_pair(Program(export_capsules))[1](X)


def test_pointwise_network_gets_no_lazy_tensors():
    model = nn.Sequential(*(nn.Conv2d(16, 16, size) for size in (3, 1, 1, 1, 1)))
    assert {type(layer) for layer in derainops.accelerate_model(model)} == {derainops.Conv2d}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.group_norm(x, 4),
        lambda x: F.batch_norm(x, None, None, training=True),
        lambda x: F.prelu(x, torch.linspace(0, 1, 16)),
        lambda x: F.avg_pool2d(x, 3),
        lambda x: F.max_pool2d(x, 3),
        lambda x: F.adaptive_avg_pool2d(x, 5),
        *(partial(F.interpolate, size=50, mode=x) for x in ("nearest", "bilinear", "bicubic")),
        *(partial(F.pad, pad=(1, 2, 3, 0), mode=x) for x in ("constant", "reflect", "replicate")),
        lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 4), 2),
        lambda x: F.elu(F.hardswish(F.relu6(x))) * x.amax(1, keepdim=True),
    ],
)
@pytest.mark.parametrize("materialized", ["input", "result"])
def test_gradient_with_mixed_layouts(function, materialized):
    """The backward operator gets one contiguous operand and one that is channels-last."""

    def run_function(m, x):
        y = m.first(x)
        result = function(y)
        if materialized == "result":
            return result.flatten()
        return (result * function(m.second(x))).sum(1) + y.flatten()[0]

    model, accelerated = create_model_pair(Program(run_function))
    assert_same_result(accelerated(X), model(X))
    assert_same_gradients(model, accelerated, X)


def test_second_derivative():
    def compute_penalty_gradient(module):
        x = X.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(module(x).square().mean(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), module.first.weight)[0]

    pair = create_model_pair(Program(lambda m, x: m.second(m.first(x).tanh())))
    expected, actual = map(compute_penalty_gradient, pair)
    assert (actual - expected).norm() < 1e-3 * expected.norm()


def test_invalid_input_raises_torchs_error():
    _, accelerated = create_model_pair(
        Program(lambda m, x: m.second(torch.cat([m.first(x)] * 2, 1)))
    )
    with pytest.raises(RuntimeError, match="to have 16 channels, but got 32"):
        accelerated(X)
    assert type(accelerated.first(X)) is torch.Tensor
    with pytest.raises(TypeError, match="Module, not str"):
        derainops.accelerate_model("model.pt")


@torch.no_grad()
def test_copying_compilation_and_export():
    model, accelerated = create_model_pair(Program(run_residual_block))
    for converted in (
        pickle.loads(pickle.dumps(derainops.accelerate_model(accelerated))),
        torch.compile(accelerated, backend="aot_eager", fullgraph=True),
        torch.export.export(accelerated, (X,)).module(),
        torch.fx.symbolic_trace(accelerated),
    ):
        assert_same_result(converted(X), model(X))


@torch.no_grad()
def test_other_precisions_and_flop_count():
    def run_variants(module):
        with FlopCounterMode(display=False) as counter:
            module(X)
        with torch.autocast("cpu", torch.bfloat16):
            low_precision = module(X)
        return counter.get_total_flops(), low_precision, module.double()(X.double())

    assert_close(*map(run_variants, create_model_pair(Program(run_residual_block))))


class CrissCrossAttention(nn.Module):
    """Has the name and the parameters of CCNet's module, or mmcv's."""

    def __init__(self, mmcv=False, scale=1.0):
        super().__init__()
        self.query_conv, self.key_conv, self.value_conv = (nn.Conv2d(16, n, 1) for n in (2, 2, 16))
        gate = nn.Parameter(torch.tensor(0.5 if mmcv else [0.5]))
        self.gamma = nn.ParameterDict({"scale": gate}) if mmcv else gate
        self.scale = scale

    def forward(self, x):
        q, k, v = self.query_conv(x), self.key_conv(x), self.value_conv(x)
        gate = self.gamma["scale"] if isinstance(self.gamma, nn.Module) else self.gamma
        return gate * reference.criss_cross_attention(q, k, v, scale=self.scale) + x


class PAM_Module(CrissCrossAttention):
    def forward(self, x):
        q, k, v = (conv(x).flatten(2) for conv in self.children())
        return self.gamma * (v @ (q.mT @ k).softmax(-1).mT).view_as(x) + x


class CAM_Module(nn.Module):
    def __init__(self, stores_attention=False):
        super().__init__()
        self.gamma, self.stores_attention = nn.Parameter(torch.tensor([0.5])), stores_attention

    def forward(self, x):
        flat = x.view(*x.shape[:2], -1)
        attention = (-flat @ flat.mT).softmax(-1)
        if self.stores_attention:
            self.attention = attention
        return self.gamma * (attention @ flat).view_as(x) + x


class Spacial_IRNN(nn.Module):
    def __init__(self):
        super().__init__()
        for direction in ("up", "right", "down", "left"):
            self.add_module(f"{direction}_weight", nn.Conv2d(16, 16, 1, groups=16))
        nn.init.constant_(self.up_weight.weight, 1.02)

    def forward(self, x):
        weight = torch.stack([conv.weight.flatten() for conv in self.children()])
        bias = torch.stack([conv.bias for conv in self.children()])
        return reference.irnn(x, weight, bias).chunk(4, 1)


@pytest.mark.parametrize(
    ("create_module", "expected_line"),
    [
        (CrissCrossAttention, "0: CrissCrossAttention -> CrissCrossAttention"),
        (lambda: CrissCrossAttention(mmcv=True), "-> MmcvCrissCrossAttention"),
        (PAM_Module, "0: PAM_Module -> PositionAttention"),
        (CAM_Module, "0: CAM_Module -> ChannelAttention"),
        (Spacial_IRNN, "0: Spacial_IRNN -> SpaNetIRNN"),
        (lambda: CrissCrossAttention(scale=0.9), "skipped: it could not be verified"),
        (lambda: CAM_Module(stores_attention=True), "sets an attribute"),
        (lambda: nn.LazyConv2d(4, 3), "0: LazyConv2d skipped: it is a subclass of Conv2d"),
    ],
)
def test_module_is_converted_only_if_equivalent(create_module, expected_line):
    model, lines, x = nn.Sequential(create_module()), [], X[..., :9, :11] / 4
    state, random_state = model.state_dict(keep_vars=True), torch.get_rng_state()
    expected = copy.deepcopy(model)(x)
    torch.set_rng_state(random_state)
    assert derainops.accelerate_model(model, report=lines.append) is model
    assert expected_line in lines[0]
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_close(model(x), expected, **TOLERANCE)
    assert all(model.state_dict(keep_vars=True)[key] is value for key, value in state.items())
