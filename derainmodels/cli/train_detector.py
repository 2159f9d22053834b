"""`python -m derainmodels.cli.train_detector`: reproduces the bundled rain detector."""

import logging
import math
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

import torch

from derainmodels.cli.options import parse_non_negative_int, parse_positive_int
from derainmodels.data.layouts import find_pairs
from derainmodels.models.rain_detector import RainDetector, load_detector
from derainmodels.training import detector as training


def main(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--dry", type=Path, nargs="+", required=True, help="directories of rain-free photos")
    add("--rainy", type=Path, nargs="+", required=True, help="directories of real rainy photos")
    add("--pairs", type=Path, help="a paired dataset, whose clean images are used as dry photos")
    add("-o", "--output", type=Path, required=True, help="the weights file to write")
    add("--backbone", type=Path, help="timm's MobileNetV3-Small weights (default: download them)")
    add("--init", type=Path, help="a trained detector to fine-tune, in place of the backbone")
    add("--learning-rate", type=float, default=1e-3)
    add("--steps", type=parse_positive_int, default=10_000)
    add("--batch-size", type=parse_positive_int, default=4, help="in groups of 14 patches")
    add("--timeout", type=float, default=math.inf, help="finish the schedule in this many seconds")
    add("--device", default="cpu")
    add("--workers", type=parse_non_negative_int, default=0)
    add("--seed", type=parse_non_negative_int, default=0)
    options = parser.parse_args(arguments)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("derainmodels").setLevel(logging.INFO)

    dry_photos, rainy_photos = (
        [training.read_pixels(path) for path in training.split_photos(directories)[0]]
        for directories in (options.dry, options.rainy)
    )
    if options.pairs:
        sources = dict.fromkeys(pair.clean for pair in find_pairs(options.pairs, "train"))
        dry_photos += [source.read(training.read_pixels) for source in sources]
    torch.manual_seed(options.seed)
    if options.init:
        detector = load_detector(options.init)
    else:
        detector = RainDetector(batch_norm=True)
        training.load_backbone(detector, options.backbone)
    training.train_detector(
        detector,
        training.create_dataset(dry_photos, rainy_photos, options.seed),
        options.output,
        step_count=options.steps,
        batch_size=options.batch_size,
        learning_rate=options.learning_rate,
        device=options.device,
        worker_count=options.workers,
        timeout=options.timeout,
    )


if __name__ == "__main__":
    main()
