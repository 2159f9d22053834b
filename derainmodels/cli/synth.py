"""`derain synth`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from derainmodels.cli.options import parse_non_negative_int, parse_positive_int

SUMMARY = "make a paired dataset by adding rain to clean photos"
# The keys of WEATHER_PRESETS, whose module imports torch.
WEATHER_NAMES = ("shower", "storm", "motion-blur", "curtain", "drizzle", "drops", "night", "fog")


def add_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add("clean", type=Path, help="a rain-free photo, or a directory of them")
    add("-o", "--output", "--out", type=Path, required=True, help="a new or empty directory")
    add("--depth", type=Path, help="depth maps named as the photos, bright where near")
    add("--copies", type=parse_positive_int, default=1, help="rainy versions of each photo")
    add("--weather", choices=WEATHER_NAMES, help="(default: a mixture)")
    add("--streak-scale", type=float, default=1.0, help="widen and lengthen streaks by this factor")
    add("--seed", type=parse_non_negative_int, default=0)


def run_command(options: Namespace) -> None:
    from derainmodels.synthesis.dataset import write_dataset

    pair_count = write_dataset(
        options.clean,
        options.output,
        depth_source=options.depth,
        copy_count=options.copies,
        weather=options.weather,
        streak_scale=options.streak_scale,
        seed=options.seed,
    )
    print(f"{options.output}: {pair_count} pairs")
