"""`derain train`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from derainmodels.cli.model_options import add_weights_option
from derainmodels.cli.options import (
    add_rainy_side_option,
    parse_non_negative_int,
    parse_positive_int,
)
from derainmodels.errors import require_extra

SUMMARY = "train or fine-tune a model"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "recipe",
        nargs="?",
        help="a built-in recipe or a TOML file (default: one that suits --model)",
    )
    add(
        "--model",
        help="the network to train in place of the recipe's: a bundled name, a weights file, "
        "file.py:Class, package.module:Class, or a checkpoint that spandrel recognises",
    )
    add_weights_option(parser)
    add("--data", type=Path, metavar="DIR", help="rainy and clean pairs")
    add(
        "--clean",
        type=Path,
        metavar="DIR",
        help="clean images, if --data holds only the rainy ones",
    )
    add_rainy_side_option(parser)
    add(
        "--backgrounds",
        type=Path,
        action="append",
        default=[],
        metavar="PATH",
        help="rain-free photos or video for synthetic rain; may be repeated",
    )
    add(
        "--unlabeled",
        type=Path,
        metavar="PATH",
        help="real rain with no ground truth: a directory or a video",
    )
    add("--out", type=Path, required=True, metavar="DIR", help="the run's output directory")
    add(
        "--steps",
        type=parse_positive_int,
        help="stop at this step; --set steps=N changes the schedule",
    )
    add(
        "--set",
        action="extend",
        nargs="+",
        default=[],
        metavar="KEY=VALUE",
        help="override recipe keys",
    )
    add("--resume", action="store_true", help="continue from the checkpoint in --out")
    add("--accelerator", default="auto", choices=("auto", "cpu", "cuda"))
    add("--devices", type=parse_positive_int, default=1, help="on each node (default: 1)")
    add("--nodes", type=parse_positive_int, default=1)
    add("--workers", type=parse_non_negative_int, help="data loader processes for each device")
    add("--tensorboard", action="store_true", help="also log to OUT/tensorboard")


def run_command(options: Namespace) -> None:
    with require_extra("train"):
        from derainmodels.training.api import train_model

    train_model(
        options.recipe,
        output_directory=options.out,
        model=options.model,
        weights=options.weights,
        data=options.data,
        clean=options.clean,
        rainy_side=options.rainy_side,
        backgrounds=options.backgrounds,
        unlabeled=options.unlabeled,
        overrides=options.set,
        steps=options.steps,
        resume=options.resume,
        accelerator=options.accelerator,
        devices=options.devices,
        nodes=options.nodes,
        workers=options.workers,
        tensorboard=options.tensorboard,
    )
