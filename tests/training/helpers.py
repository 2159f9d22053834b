"""Small recipes, steps and runs."""

import csv

import torch

from derainmodels.training.api import train_model
from derainmodels.training.objective import Objective
from derainmodels.training.recipe_loader import parse_request
from derainmodels.training.run_setup import set_up_new_run
from derainmodels.training.source_images import DataSources
from derainmodels.training.train_step import TrainStep

TINY_SEMI_RAINGAN = [
    "model.cfrn.width=24",
    "model.cfrn.blocks=1",
    "model.cfrn.outer_width=8",
    "model.cfrn.outer_blocks=0",
    "model.mapn.width=8",
    "model.mapn.pooling=[2]",
    "model.gdpn.widths=[8, 8]",
]
TINY_DR_NET = ["model.width=8", "model.layers=2", "loss.perceptual=0"]
SMALL_RUN = ["batch=2", "data.crop=40", "data.validation=1", "data.buffer=0", "init=", "teacher="]


def get_overrides(recipe_name, *overrides):
    architecture = TINY_DR_NET if recipe_name.startswith("dr-net") else TINY_SEMI_RAINGAN
    return [*architecture, *SMALL_RUN, "data.taught=0", "precision=float32", *overrides]


def create_objective(recipe_name, *overrides, has_unlabeled=True):
    """A recipe and its objective, with gates that are not 0, so that every layer has an effect."""
    request = parse_request(recipe_name, get_overrides(recipe_name, *overrides))
    checkpoint, generator, spec = set_up_new_run(request, None, None, DataSources())
    objective = Objective(checkpoint.recipe, generator, spec, has_unlabeled)
    for name, parameter in objective.named_parameters():
        if name.endswith((".gamma", ".beta")):
            parameter.data.fill_(0.5)
    return checkpoint.recipe, objective


def create_train_step(recipe_name, *overrides, device="cpu"):
    return TrainStep(*create_objective(recipe_name, *overrides), torch.device(device))


def create_samples(seed=0, count=2, side=40):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (count, 11, side, side), generator=generator, dtype=torch.uint8)


def train_tiny(recipe_name, output_directory, *overrides, **options):
    return train_model(
        recipe_name,
        output_directory=output_directory,
        overrides=get_overrides(recipe_name, *overrides),
        **{"accelerator": "cpu", "workers": 0} | options,
    )


def read_trainer_state(run_directory):
    return torch.load(run_directory / "checkpoint.pt", "cpu", weights_only=True)["trainer"]


def read_log(run_directory, name="log.csv"):
    return list(csv.DictReader((run_directory / name).read_text().splitlines()))


def flatten_tensors(tensors):
    return torch.cat([tensor.detach().flatten().cpu() for tensor in tensors])


def get_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()
