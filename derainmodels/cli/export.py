"""`derain export`."""

import contextlib
import gc
import io
import logging
import re
import warnings
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from pathlib import Path

from derainmodels.cli.model_options import add_model_option, add_weights_option
from derainmodels.errors import DerainError

SUMMARY = "write a model as ONNX"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, required=True, help="the .onnx file")
    add_model_option(parser)
    add_weights_option(parser)
    parser.add_argument(
        "--size",
        type=parse_size,
        metavar="HxW",
        help="a fixed height and width, such as 1080x1920 (default: dynamic shapes)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an existing file")


def parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)[xX×]([1-9]\d*)", text)):
        raise ArgumentTypeError(f"expected HEIGHTxWIDTH, such as 1080x1920, not {text!r}")
    return int(match[1]), int(match[2])


def run_command(options: Namespace) -> None:
    output = options.output
    if output.suffix.lower() != ".onnx":
        raise DerainError(f"{output}: the name must end in .onnx")
    if output.exists() and Path(options.model).resolve() == output.resolve():
        raise DerainError(f"{output}: is the input model, which is never overwritten")
    if output.exists() and not options.overwrite:
        raise DerainError(f"{output}: exists; pass --overwrite")
    with _configure_tracing():
        from derainmodels.runtime.onnx_export import export_onnx

        difference = export_onnx(options.model, output, weights=options.weights, size=options.size)
    shapes = "height {}, width {}".format(*options.size) if options.size else "dynamic shapes"
    print(f"Wrote {output} ({shapes}).")
    if difference is None:
        print("Not checked against PyTorch, because onnxruntime is not installed.")
    else:
        print(f"ONNX Runtime matches PyTorch within {255 * difference:.1g} grey levels.")
    print("The graph is the bare network (--scale 1): scale selection and tiling are not in it.")


@contextlib.contextmanager
def _configure_tracing() -> Iterator[None]:
    """Hide the exporter's internal diagnostics, and pause the garbage collector, which slows it."""
    logging.disable(logging.ERROR)
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        gc.enable()
        logging.disable(logging.NOTSET)
