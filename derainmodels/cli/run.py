"""`derain run`."""

import math
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from fractions import Fraction
from pathlib import Path

from derainmodels.cli.model_options import add_model_options, create_derainer
from derainmodels.cli.options import add_lookahead_option, parse_non_negative_int
from derainmodels.errors import DerainError

SUMMARY = "derain photos, directories or video"
CODEC_NAMES = ("h264", "hevc", "vp9", "av1", "prores", "ffv1")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="a photo, a video or a directory")
    add("-o", "--output", type=Path, required=True, help="a file name or a directory")
    add_model_options(parser)
    add("--strength", type=float, default=1.0, help="how much of the change to apply, 0 to 1")
    add("--compare", action="store_true", help="also write NAME.compare, before beside after")
    add("--maps", action="store_true", help="also write NAME.attention and NAME.depth for photos")
    add("--strip-metadata", action="store_true", help="omit EXIF, XMP, location and other tags")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--overwrite", action="store_true", help="replace existing outputs")
    add("--skip-existing", action="store_true", help="keep existing outputs, and write the rest")

    add_lookahead_option(parser)
    add = parser.add_argument_group("video").add_argument
    add("--codec", choices=CODEC_NAMES, help="default: h264, but hevc for HDR and vp9 in WebM")
    add("--crf", type=parse_non_negative_int, help="lower is better (default: 17; vp9 and av1: 20)")
    add("--start", type=parse_time, default=0, metavar="TIME", help="seconds, or [HH:]MM:SS")
    add("--end", type=parse_time, default=math.inf, metavar="TIME", help="likewise, exclusive")
    add("--no-temporal", action="store_true", help="process each frame on its own")
    add("--clip", action="store_true", help="treat each directory's photos as numbered frames")
    add(
        "--fps",
        type=parse_frame_rate,
        default="25",
        help="of a video made from a directory of frames, such as 30000/1001 (default: 25)",
    )


def parse_time(text: str) -> float:
    try:
        parts = [float(part) for part in reversed(text.split(":"))]
    except ValueError:
        parts = []
    if not 1 <= len(parts) <= 3 or "-" in text or not all(map(math.isfinite, parts)):
        raise ArgumentTypeError(f"expected seconds or [HH:]MM:SS, not {text!r}")
    return sum(part * 60**index for index, part in enumerate(parts))


def parse_frame_rate(text: str) -> Fraction:
    try:
        rate = Fraction(text).limit_denominator(1001)
    except (ValueError, ZeroDivisionError):
        rate = Fraction(0)
    if not 0 < rate <= 1000:
        raise ArgumentTypeError(f"expected a frame rate above 0 and up to 1000, not {text!r}")
    return rate


def run_command(options: Namespace) -> int:
    from tqdm import tqdm

    from derainmodels.inference.file_jobs import run_jobs
    from derainmodels.inference.jobs import Outcome, RunSettings, Status
    from derainmodels.inference.output_paths import ExistingPolicy, OutputExistsError, plan_jobs
    from derainmodels.io.files import TruncatedVideoError

    settings = RunSettings(
        strip_metadata=options.strip_metadata,
        temporal=not options.no_temporal,
        lookahead=options.lookahead,
        photos_are_frames=options.clip,
        frame_rate=options.fps,
        codec=options.codec,
        crf=options.crf,
        start=options.start,
        end=options.end,
        show_progress=True,
    )
    derainer = create_derainer(options, strength=options.strength)
    map_names = tuple(derainer.spec.auxiliary_outputs) if options.maps else ()
    if options.maps and not map_names:
        raise DerainError(f"--maps: {options.model} predicts no attention or depth")
    if options.maps and options.clip:
        raise DerainError("--maps applies to photos, not to the frames of --clip")
    existing: ExistingPolicy = (
        "overwrite" if options.overwrite else "skip" if options.skip_existing else "refuse"
    )
    extras = ("compare",) * options.compare + map_names
    try:
        plan = plan_jobs(options.inputs, options.output, existing, extras)
    except OutputExistsError as error:
        raise DerainError(f"{error}; pass --overwrite or --skip-existing") from None
    if options.maps and not any(job.extras == extras for job in plan.jobs):
        raise DerainError("--maps applies to photos, and these inputs hold none")
    statuses: list[Status] = []

    def report(outcome: Outcome) -> None:
        statuses.append(outcome.status)
        is_truncated = outcome.error_type is TruncatedVideoError
        hint = "; pass that time as --end to process what remains" * is_truncated
        for message in outcome.messages:
            tqdm.write(f"derain: {message}{hint}", sys.stderr)

    run_jobs(derainer, plan, settings, report)
    if Status.UNCHANGED in statuses:
        print("derain: pass --scale 1 to process files where no rain is detected", file=sys.stderr)
    print(", ".join(f"{statuses.count(status)} {status}" for status in Status))
    return int(Status.FAILED in statuses)
