"""The networks that a recipe trains, and their losses on a batch."""

from collections.abc import Callable, Sequence

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from derainmodels import losses
from derainmodels.data.training_dataset import Batch
from derainmodels.errors import DerainError
from derainmodels.models.architectures import build_model
from derainmodels.models.discriminators import DISCRIMINATORS, Discriminator
from derainmodels.models.forward import Maps, copy_module, run_model
from derainmodels.models.spec import ModelSpec
from derainmodels.training.recipe import Recipe

#: Unweighted losses by recipe key, which is also their log column.
type Losses = dict[str, Tensor]

_PIXEL_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "l1": F.l1_loss,
    "mse": F.mse_loss,
    "log_mse": losses.log_mse_loss,
    "charbonnier": losses.charbonnier_loss,
    "ssim": losses.ssim_loss,
}


class Objective(nn.Module):
    """Semi-RainGAN's G_L and G_U share their weights, as `generator`. `rerainer` is its G′.

    The names of the submodules are keys in checkpoints.
    """

    def __init__(
        self, recipe: Recipe, generator: nn.Module, spec: ModelSpec, has_unlabeled: bool
    ) -> None:
        super().__init__()
        loss, self.spec = recipe.loss, spec
        self.loss_weights: dict[str, float] = msgspec.to_builtins(loss)
        self.loss_weights |= {"discriminator": 1.0, "unlabeled_discriminator": 1.0}
        self.is_semi_supervised = has_unlabeled and loss.uses_unlabeled
        self.generator, self.rerainer = generator.train(), None
        if has_unlabeled and loss.cycle:
            self.rerainer = build_model(recipe.model) if recipe.model else copy_module(generator)
        self.discriminator = _create_discriminator(recipe, spec) if loss.adversarial else None
        self.unlabeled_discriminator = None
        if has_unlabeled and loss.unlabeled_adversarial:
            self.unlabeled_discriminator = _create_discriminator(recipe, spec)
        self.perceptual = losses.PerceptualLoss(recipe.vgg) if loss.perceptual else None

    def get_generator_parameters(self) -> list[nn.Parameter]:
        return _get_trained_parameters(self.generator, self.rerainer)

    def get_discriminator_parameters(self) -> list[nn.Parameter]:
        return _get_trained_parameters(self.discriminator, self.unlabeled_discriminator)

    def get_running_statistics(self) -> list[Tensor]:
        """The normalization layers' buffers, which a forward pass updates."""
        suffixes = ("running_mean", "running_var", "num_batches_tracked")
        return [buffer for name, buffer in self.named_buffers() if name.endswith(suffixes)]

    def get_branches(self) -> Sequence[Callable[[Batch], Losses]]:
        """Backpropagating one branch before running the next halves the peak memory."""
        branches = [self.compute_supervised_losses, self.compute_unsupervised_losses]
        return branches if self.is_semi_supervised else branches[:1]

    def sum_losses(self, terms: Losses) -> Tensor:
        """Generator and discriminator losses reach disjoint parameters, so one sum serves both."""
        return torch.stack([self.loss_weights[name] * term for name, term in terms.items()]).sum()

    def compute_supervised_losses(self, batch: Batch) -> Losses:
        weights = self.loss_weights
        restored, maps = self._run_network(self.generator, batch.rainy, resize_maps=True)
        terms = {
            name: compute_loss(restored, batch.clean)
            for name, compute_loss in _PIXEL_LOSSES.items()
            if weights[name]
        }
        if weights["leftover"]:
            terms["leftover"] = losses.residual_rain_loss(restored, batch.clean, batch.streaks)
        if self.perceptual is not None:
            terms["perceptual"] = self.perceptual(restored, batch.clean)
        if weights["depth"] and "depth" in maps:
            terms["depth"] = losses.masked_l1_loss(maps["depth"], batch.depth)
        if weights["depth_entropy"] and "depth" in maps:
            terms["depth_entropy"] = losses.masked_cross_entropy_loss(maps["depth"], batch.depth)
        if weights["attention_entropy"] and "attention" in maps:
            # Most streaks are faint; the square root spreads them over the map's range.
            terms["attention_entropy"] = losses.masked_cross_entropy_loss(
                maps["attention"], batch.streaks.sqrt()
            )
        if self.discriminator is not None:
            terms["adversarial"], terms["discriminator"] = losses.compute_adversarial_losses(
                self.discriminator, restored, batch.clean
            )
        return terms

    def compute_unsupervised_losses(self, batch: Batch) -> Losses:
        restored, _ = self._run_network(self.generator, batch.unlabeled)
        terms = {}
        if self.unlabeled_discriminator is not None:
            terms["unlabeled_adversarial"], terms["unlabeled_discriminator"] = (
                losses.compute_adversarial_losses(
                    self.unlabeled_discriminator, restored, batch.clean
                )
            )
        if self.rerainer is not None:
            reconstructed, _ = self._run_network(self.rerainer, restored)
            terms["cycle"] = F.l1_loss(reconstructed, batch.unlabeled)
        if self.loss_weights["total_variation"]:
            terms["total_variation"] = losses.total_variation_loss(restored)
        return terms

    def _run_network(
        self, network: nn.Module, image: Tensor, resize_maps: bool = False
    ) -> tuple[Tensor, Maps]:
        result, maps = run_model(network, self.spec, image, resize_maps=resize_maps)
        return result.float(), maps


def _create_discriminator(recipe: Recipe, spec: ModelSpec) -> Discriminator:
    name = recipe.discriminator or spec.discriminator
    discriminator = DISCRIMINATORS[name]()
    if min(recipe.data.crop_size) < discriminator.minimum_size:
        raise DerainError(
            f"data.crop is {recipe.data.crop}, expected at least {discriminator.minimum_size} "
            f"for the {name} discriminator"
        )
    return discriminator


def _get_trained_parameters(*networks: nn.Module | None) -> list[nn.Parameter]:
    parameters = (x for network in networks if network is not None for x in network.parameters())
    return [parameter for parameter in parameters if parameter.requires_grad]
