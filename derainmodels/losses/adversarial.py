"""Adversarial losses. Each discriminator supplies its own criterion."""

import torch
from torch import Tensor

from derainmodels.models.discriminators import Discriminator


def compute_adversarial_losses(
    discriminator: Discriminator, fake: Tensor, real: Tensor
) -> tuple[Tensor, Tensor]:
    """The generator's loss and the discriminator's. Each reaches only its own parameters."""
    frozen = {name: value.detach() for name, value in discriminator.named_parameters()}
    fake_scores = torch.func.functional_call(discriminator, frozen, fake)
    real_loss = discriminator.compute_loss(discriminator(real), real=True)
    fake_loss = discriminator.compute_loss(discriminator(fake.detach()), real=False)
    return discriminator.compute_loss(fake_scores, real=True), real_loss + fake_loss
