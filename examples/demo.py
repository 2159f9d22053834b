"""Writes demo.png, before beside after: `python examples/demo.py [RAINY_PHOTO]`."""

import sys
from pathlib import Path

import numpy as np
import torch

from derainmodels import DerainError, derain
from derainmodels.io.images import read_rgb, write_image
from derainmodels.synthesis import add_rain


def create_rainy_sample() -> torch.Tensor:
    """Synthetic rain on Rachel Michetti's CC0 cup of coffee, from scikit-image's sample data."""
    clean = read_rgb(Path(__file__).with_name("coffee.jpg"))
    return add_rain(clean, np.random.default_rng(3), weather="shower").rainy


def main(photo: str | None = None) -> None:
    output = Path("demo.png")
    if photo and Path(photo).resolve() == output.resolve():
        raise DerainError("demo.png is the output path; rename the input photo")
    rainy = read_rgb(Path(photo)) if photo else create_rainy_sample()
    write_image(output, torch.cat([rainy, derain(rainy)], 2))
    print(f"wrote {output}")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except DerainError as error:
        sys.exit(str(error))
