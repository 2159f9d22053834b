"""Measures what the default `fine-tune` recipe gains on one clip, and loses on other rain.

    python -m benchmarks.fine_tuning NTURain/a1_Rain NTURain/a1_GT Rain100L

Trains on frames 1-28, with and without their ground truth. Prints a Markdown table of the
network's luma PSNR on frames 35-40, one at a time, and on the second dataset.
"""

import argparse
import shutil
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from derainmodels import Derainer, train_model
from derainmodels.config import DEFAULT_MODEL
from derainmodels.data.image_pairs import Pair
from derainmodels.data.layouts import find_pairs
from derainmodels.io.pixel_formats import from_unit_range, to_unit_range
from derainmodels.metrics import luma, psnr

TRAINING_FRAMES, TEST_FRAMES = slice(0, 28), slice(34, 40)


def compute_psnr(derainer: Derainer, pairs: list[Pair]) -> float:
    scores = []
    for pair in pairs:
        restored = to_unit_range(from_unit_range(derainer.process_pixels(pair.rainy.read()).pixels))
        scores.append(psnr(luma(restored[None]), luma(pair.clean.read()[None])).item())
    return fmean(scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("rainy_frames", "clean_frames", "dataset"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    frames = find_pairs(options.rainy_frames, "train", clean_directory=options.clean_frames)
    test_sets = frames[TEST_FRAMES], find_pairs(options.dataset, "test")

    def print_row(name: str, model: str | Path) -> None:
        derainer = Derainer(model, precision="float32", scale=1)
        cells = [name, *(f"{compute_psnr(derainer, pairs):.2f}" for pairs in test_sets)]
        print("|", " | ".join(cells), "|", flush=True)

    print(f"| Weights | Frames 35–40 | {options.dataset.name} |\n|---|---|---|")
    print_row("Bundled", DEFAULT_MODEL)
    with TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        for name, part in (("input", "rainy"), ("target", "clean")):
            (root / "pairs" / name).mkdir(parents=True)
            for pair in frames[TRAINING_FRAMES]:
                shutil.copy(getattr(pair, part).path, root / "pairs" / name)
        for name, source in (
            ("Fine-tuned on pairs", {"data": root / "pairs"}),
            ("Fine-tuned on the rainy frames alone", {"unlabeled": root / "pairs" / "input"}),
        ):
            result = train_model(
                "fine-tune", output_directory=root / name, steps=options.steps, **source
            )
            print_row(name, result.weights_path)


if __name__ == "__main__":
    main()
