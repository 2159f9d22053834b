"""The options that select and configure a model."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from derainmodels.config import DEFAULT_MODEL, PRECISIONS

if TYPE_CHECKING:
    from derainmodels.inference.derainer import Derainer

MODEL_HELP = (
    "a bundled name, a weights file, file.py:Class, package.module:Class, an .onnx file, "
    "or a checkpoint that spandrel recognises"
)


def add_model_options(parser: ArgumentParser) -> None:
    """Add --model, --weights, --device, --precision and --scale, for `create_derainer`."""
    add_model_option(parser)
    add_weights_option(parser)
    add_inference_options(parser)


def add_model_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help=f"{MODEL_HELP} (default: %(default)s)"
    )


def add_weights_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--weights", type=Path, metavar="FILE", help="weights to load into a model given as a class"
    )


def add_inference_options(parser: ArgumentParser) -> None:
    """Add --device, --precision and --scale."""
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        help="of the network's arithmetic (default: float16 for the bundled models on a GPU, "
        "otherwise float32)",
    )
    parser.add_argument(
        "--scale",
        type=parse_scale,
        metavar="auto|N",
        help="run the network on the image reduced N times, or at several scales such as 4,1; "
        "auto selects them and leaves rain-free images unchanged "
        "(default: auto for the bundled models, otherwise 1)",
    )


def parse_scale(text: str) -> str | tuple[float, ...]:
    if text == "auto":
        return text
    try:
        scales = tuple(float(part) for part in text.split(","))
    except ValueError:
        scales = (math.nan,)
    if not all(1 <= scale < math.inf for scale in scales):
        raise ArgumentTypeError(f"expected auto or a number of at least 1, not {text!r}")
    return scales


def create_derainer(options: Namespace, **overrides: Any) -> "Derainer":
    """The `Derainer` that the options describe. `overrides` are further arguments for it."""
    from derainmodels.inference.derainer import Derainer

    names = ("model", "weights", "device", "precision", "scale")
    return Derainer(**{name: x for name, x in vars(options).items() if name in names} | overrides)
