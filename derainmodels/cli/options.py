"""Option types and dataset options that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path


def parse_non_negative_int(text: str) -> int:
    if int(text) < 0:
        raise ArgumentTypeError("must not be negative")
    return int(text)


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError("must be at least 1")
    return int(text)


def add_rainy_side_option(parser: ArgumentParser) -> None:
    text = "which half is rainy, if each file holds a pair side by side"
    parser.add_argument("--rainy-side", choices=("left", "right"), help=text)


def add_clean_option(parser: ArgumentParser) -> None:
    text = "the directory of clean images; the dataset argument then names the rainy ones"
    parser.add_argument("--clean", type=Path, metavar="DIR", help=text)


def add_lookahead_option(parser: ArgumentParser) -> None:
    text = "how many later frames the temporal stage uses (default: %(default)s)"
    parser.add_argument("--lookahead", type=int, choices=(0, 1, 2), default=2, help=text)
