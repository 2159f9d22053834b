"""Resolves the recipe and the generator of a new or a resumed run."""

import os
from typing import NamedTuple

import torch
from torch import nn

from derainmodels.errors import DerainError
from derainmodels.models.architectures import ModelConfig, build_model, get_config
from derainmodels.models.external import is_class_reference
from derainmodels.models.forward import copy_module, get_model_spec
from derainmodels.models.registry import ModelReference, resolve_model
from derainmodels.models.spec import ModelSpec
from derainmodels.training.checkpoint import Checkpoint
from derainmodels.training.recipe_loader import (
    RecipeRequest,
    create_recipe,
    expand_request,
    update_recipe,
)
from derainmodels.training.source_images import DataSources


class RunSetup(NamedTuple):
    #: Has no trainer state yet in a new run.
    checkpoint: Checkpoint
    generator: nn.Module
    spec: ModelSpec


def set_up_new_run(
    request: RecipeRequest,
    model: ModelReference | None,
    weights: str | os.PathLike[str] | None,
    sources: DataSources,
) -> RunSetup:
    """A given `model` replaces the recipe's architecture and its `init`."""
    if weights is not None and model is None:
        raise DerainError(f"{weights}: `weights` needs the `model` that they belong to")
    is_untrained = isinstance(model, nn.Module) or is_class_reference(str(model))
    base = request.base
    if base is None:
        is_built_in = model is None or (not is_untrained and get_config(resolve_model(model)[0]))
        generic = "generic" if sources.data and not sources.backgrounds else "generic-synthetic"
        base = "fine-tune" if is_built_in else generic
    table, architecture = expand_request(RecipeRequest(base, request.changes))
    if model is not None:
        table["init"] = str(weights or ("" if is_untrained else model))
    # The weights of a class are drawn before the recipe can be validated.
    torch.manual_seed(seed if isinstance(seed := table.get("seed"), int) else 0)
    reference = model if model is not None else str(table.get("init", ""))
    if reference == "":
        recipe = create_recipe(table, architecture)
        assert recipe.model is not None
        generator = build_model(recipe.model)
        spec = get_model_spec(generator)
    else:
        generator, spec = _load_trainable_model(reference, weights)
        recipe = create_recipe(table, get_config(generator))
        if recipe.model is not None and recipe.model != get_config(generator):
            generator = _transfer_weights(generator, recipe.model, spec.name)
            spec = get_model_spec(generator)
    return RunSetup(Checkpoint(recipe=recipe, base=base), generator, spec)


def set_up_resumed_run(
    checkpoint: Checkpoint, request: RecipeRequest, model: ModelReference | None
) -> RunSetup:
    """The checkpoint's own recipe applies. `request` may repeat it, or adjust a few keys."""
    if request.base and checkpoint.base and request.base != checkpoint.base:
        raise DerainError(
            f"cannot resume with recipe {request.base}: the run was trained with {checkpoint.base}"
        )
    changes = dict(request.changes)
    if checkpoint.base is None and checkpoint.recipe.init:
        changes.pop("model", None)  # Format 1 ignored these keys.
    checkpoint.recipe = recipe = update_recipe(checkpoint.recipe, changes)
    if recipe.model is not None:
        generator = build_model(recipe.model)
        return RunSetup(checkpoint, generator, get_model_spec(generator))
    if model is None:
        # Loading a checkpoint never imports code that it names.
        raise DerainError("the run trains a network that is not built in; give its `model` again")
    return RunSetup(checkpoint, *_load_trainable_model(model, None))


def _load_trainable_model(
    model: ModelReference, weights: str | os.PathLike[str] | None
) -> tuple[nn.Module, ModelSpec]:
    reference = copy_module(model) if isinstance(model, nn.Module) else model
    module, spec = resolve_model(reference, weights)
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise DerainError(f"{spec.name}: has no trainable parameters")
    return module.float(), spec


def _transfer_weights(source: nn.Module, config: ModelConfig, name: str) -> nn.Module:
    """A network of `config` with the weights of `source`, which must cover all of it."""
    model, state = build_model(config), source.state_dict()
    for key, value in model.state_dict().items():
        if key not in state or state[key].shape != value.shape:
            raise DerainError(
                f"the recipe's `model` keys need {key} of shape {tuple(value.shape)}, which "
                f'{name} lacks; set init = "" to train that architecture from scratch'
            )
    model.load_state_dict(state, strict=False)
    return model
