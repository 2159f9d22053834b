"""How the losses combine, and which parameters they reach."""

import pytest
import torch

from derainmodels import DerainError, losses
from derainmodels.data.training_dataset import decode_batch
from derainmodels.training.recipe_loader import read_builtin_recipes
from tests.training.helpers import create_objective, create_samples


def test_semi_raingan_objective_is_the_sum_in_the_paper():
    _, objective = create_objective("semi-raingan")
    batch = decode_batch(create_samples().clamp(max=254))
    actual = sum(objective.sum_losses(branch(batch)) for branch in objective.get_branches())

    restored, _, depth = objective.generator.predict(batch.rainy)
    restored_real = objective.generator(batch.unlabeled)
    expected = (restored - batch.clean).abs().mean() + (depth - batch.depth).abs().mean()
    expected += (objective.rerainer(restored_real) - batch.unlabeled).abs().mean()
    expected += 0.1 * losses.total_variation_loss(restored_real)
    for discriminator, fake in (
        (objective.discriminator, restored),
        (objective.unlabeled_discriminator, restored_real),
    ):
        expected += 0.5 * ((discriminator(fake) - 1) ** 2).mean()
        expected += ((discriminator(batch.clean) - 1) ** 2).mean()
        expected += (discriminator(fake) ** 2).mean()
    assert actual.item() == pytest.approx(expected.item(), 1e-5)


def test_each_loss_has_the_weight_of_its_recipe_key():
    weights = {"leftover": 3.0, "charbonnier": 5.0, "ssim": 7.0}
    overrides = (f"loss.{name}={weight}" for name, weight in weights.items())
    _, objective = create_objective("semi-raingan-lite", *overrides)
    terms = objective.compute_supervised_losses(decode_batch(create_samples()))
    for name, weight in weights.items():
        assert objective.sum_losses({name: terms[name]}) == weight * terms[name]
    with pytest.raises(KeyError):
        objective.sum_losses({"unknown": torch.ones(())})


def test_generator_and_discriminator_losses_reach_disjoint_parameters():
    _, objective = create_objective("semi-raingan")
    terms = objective.compute_supervised_losses(decode_batch(create_samples()))
    for name, parameters in (
        ("adversarial", objective.get_discriminator_parameters()),
        ("discriminator", objective.get_generator_parameters()),
    ):
        gradients = torch.autograd.grad(terms[name], parameters, allow_unused=True)
        assert all(gradient is None for gradient in gradients)


@pytest.mark.parametrize("recipe_name", read_builtin_recipes())
def test_every_parameter_of_every_recipe_gets_a_gradient(recipe_name):
    _, objective = create_objective(recipe_name)
    for compute_losses in objective.get_branches():
        objective.sum_losses(compute_losses(decode_batch(create_samples()))).backward()
    unused_names = [
        name
        for name, parameter in objective.named_parameters()
        if parameter.grad is None or not parameter.grad.any()
    ]
    # A softmax is invariant to a shift of its logits, so these gradients may be exactly 0.
    assert [name for name in unused_names if not name.endswith("key_conv.bias")] == []


def test_crop_too_small_for_the_discriminator_is_refused():
    with pytest.raises(DerainError, match=r"data\.crop is 20, expected at least 24"):
        create_objective("semi-raingan", "data.crop=20")
