"""Measures what each part of a recipe adds, at equal wall-clock time.

    python -m benchmarks.ablations OUT --data Rain800 --backgrounds CID22 --unlabeled Mix200

Trains every variant from scratch, on a GPU if there is one, and prints a Markdown table of luma
PSNR on the validation scenes. The column `real` uses rain from photos that no variant trains on.
"""

import argparse
import csv
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from derainmodels import Derainer
from derainmodels.data.image_pairs import ImageSource
from derainmodels.io.files import find_files
from derainmodels.io.images import read_rgb
from derainmodels.metrics import luma, psnr
from derainmodels.synthesis.real_rain import extract_rain_patches, tile_rain_patches
from derainmodels.training.api import train_model
from derainmodels.training.dataset_builder import build_datasets
from derainmodels.training.pseudo_labels import PseudoLabels
from derainmodels.training.recipe_loader import read_recipe
from derainmodels.training.run_directory import RunDirectory
from derainmodels.training.source_images import DataSources, collect_images

NO_UNLABELED = "No unlabeled photos"
VARIANTS = {
    "Whole model": [],
    "Whole model, another seed": ["seed=1"],
    "No attention map": ["model.cfrn.attention_fusion=none"],
    "No depth": ["model.cfrn.depth_fusion=none"],
    "DGCM in the paper's mode": ["model.cfrn.depth_mode=paper"],
    "No leftover loss": ["loss.leftover=0"],
    "AdamW in place of Muon": ["optimizer.method=adamw"],
    NO_UNLABELED: ["teacher=", "data.taught=0"],
    "With the unsupervised losses": [
        "loss.unlabeled_adversarial=0.5",
        "loss.cycle=1.0",
        "loss.total_variation=0.1",
        "optimizer.discriminator_rate=1e-4",
    ],
}
GPU_OVERRIDES = ["precision=bfloat16", "data.buffer=20000"]
HELD_OUT_INTERVAL = 5


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--backgrounds", type=Path, action="append", required=True)
    parser.add_argument("--unlabeled", type=Path, required=True)
    parser.add_argument("--recipe", default="semi-raingan-lite")
    parser.add_argument("--set", nargs="+", default=[], help="overrides for every variant")
    parser.add_argument("--minutes", type=float, default=4, help="for each variant")
    parser.add_argument("--workers", type=int)
    return parser.parse_args()


def split_unlabeled_photos(source: Path, training_directory: Path) -> list[Tensor]:
    """Link most photos into `training_directory`, and return the rain patches of the others."""
    photos = find_files(source)
    training_directory.mkdir(parents=True)
    for index, photo in enumerate(photos):
        if index % HELD_OUT_INTERVAL:
            (training_directory / f"{index}{photo.suffix}").symlink_to(photo.resolve())
    patch_sets = (extract_rain_patches(read_rgb(photo)) for photo in photos[::HELD_OUT_INTERVAL])
    return [patches for patches in patch_sets if patches is not None]


def score_real_rain(
    weights: Path, backgrounds: list[ImageSource], patch_sets: list[Tensor]
) -> float:
    derainer, scores = Derainer(weights, precision="float32", scale=1), []
    for index, background in enumerate(backgrounds):
        clean, patches = background.read(), patch_sets[index % len(patch_sets)]
        rain = tile_rain_patches(patches, np.random.default_rng(index), *clean.shape[1:])
        restored = derainer.process_pixels((clean + rain).clamp(0, 1)).pixels
        scores.append(psnr(luma(restored[None]), luma(clean[None])).item())
    return fmean(scores)


def main() -> None:
    options = parse_options()
    unlabeled = options.output_directory / "unlabeled"
    patch_sets = split_unlabeled_photos(options.unlabeled, unlabeled)
    common_overrides = [
        "init=",
        f"max_seconds={60 * options.minutes}",
        *(f"{key}={10**9}" for key in ("steps", "save_every")),
        *(GPU_OVERRIDES if torch.cuda.is_available() else []),
        *options.set,
    ]
    recipe = read_recipe(options.recipe, [*common_overrides, *VARIANTS[NO_UNLABELED]])
    sources = DataSources(options.data, backgrounds=options.backgrounds)
    images = collect_images(recipe, sources, options.output_directory / "frames")
    _, validation = build_datasets(recipe, images, PseudoLabels())

    for index, (name, overrides) in enumerate(VARIANTS.items()):
        run = RunDirectory(options.output_directory / str(index))
        result = train_model(
            options.recipe,
            output_directory=run.path,
            data=options.data,
            backgrounds=options.backgrounds,
            unlabeled=None if name == NO_UNLABELED else unlabeled,
            overrides=[*common_overrides, *overrides],
            workers=options.workers,
        )
        *_, last_row = csv.DictReader((run.path / "log.csv").read_text().splitlines())
        scores = {key[5:]: float(x) for key, x in last_row.items() if key.startswith("psnr_")}
        weights = run.last_weights if run.last_weights.exists() else run.weights
        scores["real"] = score_real_rain(weights, validation.backgrounds, patch_sets)
        if index == 0:
            columns = ["Variant", "Steps", *scores]
            print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
        cells = [name, str(result.step), *(f"{score:.2f}" for score in scores.values())]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
