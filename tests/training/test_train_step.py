"""One step: its gradients, optimizers, schedule, EMA and precision, and what a graph needs."""

import copy

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeCopyMode
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from derainmodels import DerainError
from derainmodels.training.muon import Muon, is_muon_parameter
from tests.training.helpers import (
    create_samples,
    create_train_step,
    flatten_tensors,
    get_relative_error,
)


def get_parameters(model):
    return flatten_tensors(model.parameters())


def test_micro_batches_give_the_gradients_of_the_whole_batch():
    def run_step(*overrides):
        train_step = create_train_step("dr-net-gen", "batch=3", *overrides)
        train_step(create_samples(count=3), 0)
        gradients = [parameter.grad for parameter in train_step.objective.parameters()]
        return gradients, train_step.read_metrics()

    assert_close(run_step("pixels_per_pass=3200"), run_step(), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize(("method", "is_orthogonal"), [("muon", True), ("adamw", False)])
def test_muon_orthogonalizes_the_updates_of_hidden_layers(method, is_orthogonal):
    overrides = "model.width=24", "optimizer.rate=0.01", f"optimizer.method={method}"
    train_step = create_train_step("dr-net-gen", *overrides)
    weight = next(filter(is_muon_parameter, train_step.objective.parameters()))
    before = weight.detach().clone()
    train_step(create_samples(), 0)
    update = (weight.detach() - before).flatten(1)
    singular_values = torch.linalg.svdvals(update) / (0.01 * 0.2 * update.shape[1] ** 0.5)
    assert bool(singular_values.max() < 1.25 and singular_values[6] > 0.6) == is_orthogonal


def test_muon_matches_torch_on_a_matrix():
    initial = torch.randn(24, 40)
    weight, expected = initial.clone().view(24, 10, 2, 2), initial.clone()
    optimizer = Muon([weight], torch.tensor(0.01), weight_decay=0.5)
    reference = torch.optim.Muon([expected], 0.01, 0.5, adjust_lr_fn="match_rms_adamw")
    for gradient in torch.randn(4, 24, 40):
        weight.grad, expected.grad = gradient.view_as(weight), gradient.clone()
        optimizer.step()
        reference.step()
    # torch orthogonalizes in bfloat16.
    assert get_relative_error(weight.flatten(1) - initial, expected - initial) < 0.03


@pytest.mark.parametrize(
    ("override", "progress", "expected_factor"),
    [
        ("optimizer.decay_power=0.0", 0.75, 1),
        ("optimizer.decay_power=2.0", 0.75, 1 / 16),
        ("optimizer.schedule=cosine", 2 / 3, 1 / 4),
        ("optimizer.warmup=4", 0, 1 / 5),
    ],
)
def test_schedule_scales_the_update(override, progress, expected_factor):
    train_step = create_train_step("dr-net", "optimizer.discriminator_rate=1e-3", override)
    networks = train_step.objective.generator, train_step.objective.discriminator
    before = list(map(get_parameters, networks))
    train_step(create_samples(), progress)
    # Adam's first update is the learning rate times the sign of the gradient.
    for network, initial, rate in zip(networks, before, (2e-4, 1e-3), strict=True):
        largest_update = (get_parameters(network) - initial).abs().max().item()
        assert largest_update == pytest.approx(rate * expected_factor, rel=0.02)


def test_adamw_decays_weights_that_have_no_gradient():
    train_step = create_train_step("dr-net-gen", "optimizer.weight_decay=100.0")
    generator = train_step.objective.generator
    generator.head.weight.data.zero_()
    before = generator.stem.weight.detach().clone()
    train_step(create_samples(), 0)
    assert_close(generator.stem.weight.detach(), before * (1 - 2e-4 * 100))


def test_gradient_norm_is_clipped():
    train_step = create_train_step("dr-net-gen", "optimizer.clip=1e-3")
    train_step(create_samples(), 0)
    gradients = flatten_tensors(parameter.grad for parameter in train_step.objective.parameters())
    assert gradients.norm().item() == pytest.approx(1e-3, rel=1e-3)
    assert train_step.read_metrics()["gradient"] > 0.01


def test_ema_follows_the_weights_with_warm_up():
    train_step = create_train_step("dr-net-gen", "optimizer.ema=0.2", "optimizer.rate=0.01")
    expected = get_parameters(train_step.objective.generator)
    for decay in (1 / 10, 2 / 11, 0.2, 0.2):
        train_step(create_samples(), 0)
        expected = decay * expected + (1 - decay) * get_parameters(train_step.objective.generator)
        assert_close(get_parameters(train_step.ema.model), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_precision_applies_to_activations_and_not_to_weights(precision):
    train_step, dtypes = create_train_step("semi-raingan-lite", f"precision={precision}"), []
    generator = train_step.objective.generator
    generator.cfrn.stem.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    train_step(create_samples(), 0)
    assert dtypes == [getattr(torch, precision)]
    assert {parameter.dtype for parameter in generator.parameters()} == {torch.float32}
    assert train_step.read_metrics()["gradient"] > 0


def test_non_finite_step_changes_no_state():
    train_step = create_train_step("semi-raingan-lite")
    train_step(create_samples(), 0)
    before = copy.deepcopy(train_step.state_dict())
    stem = train_step.objective.generator.mapn.stem
    with stem.register_forward_hook(lambda _, __, output: output * torch.nan):
        train_step(create_samples(), 0)
        assert_close(train_step.state_dict(), before | {"step": 2}, rtol=0, atol=0)
        assert train_step.read_metrics()["skipped"] == 1
        train_step(create_samples(), 0)
        with pytest.raises(DerainError, match="diverged: 1 of the 1 steps up to step 3"):
            train_step.read_metrics()


class ForbidHostTensors(TorchFunctionMode):
    """Building a tensor from host values is a synchronous copy on a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function not in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("recipe_name", ["semi-raingan-lite", "semi-raingan", "dr-net"])
def test_step_never_synchronizes(recipe_name):
    """Fake tensors have no values, so reading one on the host raises."""
    losses = "loss.ssim=1.0", "loss.charbonnier=1.0"
    train_step = create_train_step(recipe_name, "precision=bfloat16", *losses)
    train_step(create_samples(), 0)
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with FakeCopyMode(mode):
        train_step = copy.deepcopy(train_step)
    samples = mode.from_tensor(create_samples())
    with mode:
        with ForbidHostTensors():
            train_step(samples, 0.5)
        with pytest.raises(DataDependentOutputException):
            get_parameters(train_step.ema.model).sum().item()
