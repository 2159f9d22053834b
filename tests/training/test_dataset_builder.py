"""Pseudo-labels, and the split between training and validation."""

import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from derainmodels import DerainError
from derainmodels.data.training_dataset import (
    decode_batch,
)
from derainmodels.io.images import write_image
from derainmodels.training.dataset_builder import build_datasets
from derainmodels.training.pseudo_labels import (
    PseudoLabels,
    generate_pseudo_labels,
    plan_pseudo_labels,
)
from derainmodels.training.recipe_loader import read_recipe
from derainmodels.training.source_images import DataSources, collect_images
from tests.training.helpers import create_objective

CPU = torch.device("cpu")


def create_scene(index):
    blocks = torch.rand(1, 3, 6, 6, generator=torch.Generator().manual_seed(index))
    return F.interpolate(blocks, scale_factor=8)[0]


def build_split(sources, tmp_path):
    recipe = read_recipe("semi-raingan-lite")
    return build_datasets(recipe, collect_images(recipe, sources, tmp_path), PseudoLabels())


def test_pseudo_labels_are_the_results_of_the_teacher(paired_directory, tmp_path):
    teacher = create_objective("dr-net-gen")[1].generator
    teacher.head.weight.data.zero_()
    teacher.head.bias.data.fill_(-1)  # Its result is always black.
    recipe = read_recipe("dr-net-gen", ["teacher=dr-net", "data.taught=1", "data.crop=40"])
    sources = DataSources(paired_directory, unlabeled=paired_directory / "input")
    images = collect_images(recipe, sources, tmp_path)
    labels = plan_pseudo_labels(images.unlabeled, [], tmp_path)
    generate_pseudo_labels(labels, teacher, CPU)
    dataset, _ = build_datasets(recipe, images, labels)
    batch = decode_batch(torch.stack([dataset[index] for index in range(8)]))
    assert batch.rainy.flatten(1).any(1).all() and not batch.clean.any()
    with pytest.raises(DerainError, match="needs `unlabeled`"):
        collect_images(recipe, replace(sources, unlabeled=None), tmp_path)


@pytest.mark.parametrize("scene_count", [2, 20])
def test_no_copy_of_a_validation_scene_is_trained_on(scene_count, tmp_path):
    for scene, copy in itertools.product(range(scene_count), range(4)):
        for directory in ("pairs/input", "pairs/target", "backgrounds"):
            suffix = "jpg" if copy == 1 else "png"
            write_image(tmp_path / directory / f"{scene}-{copy}.{suffix}", create_scene(scene))
    sources = DataSources(tmp_path / "pairs", backgrounds=[tmp_path / "backgrounds"])
    if scene_count == 2:
        sources = replace(sources, backgrounds=[])
    training_scenes, validation_scenes = (
        {x.path.stem.split("-")[0] for x in (*part.backgrounds, *(x.clean for x in part.pairs))}
        for part in build_split(sources, tmp_path)
    )
    assert validation_scenes and len(training_scenes) >= scene_count / 2
    assert training_scenes.isdisjoint(validation_scenes)


def test_footage_of_one_scene_validates_on_its_last_frames(tmp_path):
    for index in range(10):
        write_image(tmp_path / f"{index}.png", create_scene(0))
    dataset, validation = build_split(DataSources(backgrounds=[tmp_path]), tmp_path)
    assert [image.path.stem for image in validation.backgrounds] == ["8", "9"]
    assert len(dataset.backgrounds) == 8
