"""`derain eval`."""

from argparse import Action, ArgumentError, ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from derainmodels.cli.model_options import MODEL_HELP, add_inference_options
from derainmodels.cli.options import add_clean_option, add_lookahead_option, add_rainy_side_option
from derainmodels.config import DEFAULT_MODEL

SUMMARY = "score and compare models and directories of results on paired datasets"

_FORWARDED_OPTIONS = (
    *("clean", "rainy_side", "clip", "lookahead", "rgb", "device", "precision", "scale"),
    *("report", "figure", "figure_images", "overwrite"),
)


class _MethodAction(Action):
    """Collects the fields of each `MethodSource`, in the order of the command line."""

    def __call__(self, parser: Any, options: Namespace, value: Any, flag: Any = None) -> None:
        methods = options.methods = [*options.methods] or [{}]
        field = self.const
        if field in ("model", "results"):
            if "reference" in methods[-1]:
                methods.append({})
            methods[-1] |= {"reference": value, "is_results": field == "results"}
        elif field in methods[-1]:
            raise ArgumentError(self, "is given twice for one method; put it after its method")
        else:
            methods[-1][field] = value
        method = methods[-1]
        if "weights" in method and (method.get("is_results") or method.get("reference") == "none"):
            raise ArgumentError(self, "--weights must follow the --model that it is for")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "datasets", type=Path, nargs="+", metavar="DATASET", help="a directory of pairs"
    )
    add_clean_option(parser)
    add_rainy_side_option(parser)
    parser.add_argument(
        "--clip", action="store_true", help="treat each directory of numbered frames as a video"
    )
    add_lookahead_option(parser)

    methods = parser.add_argument_group("methods, each of which may be repeated")
    for name, metavar, text in (
        ("model", "MODEL", f"{MODEL_HELP}; none is the input (default: {DEFAULT_MODEL})"),
        ("results", "DIR", "another tool's results, with a subdirectory for each dataset"),
        ("weights", "FILE", "weights for the preceding --model"),
        ("label", "TEXT", "the preceding method's name in the table"),
    ):
        methods.add_argument(
            f"--{name}",
            action=_MethodAction,
            dest="methods",
            const=name,
            metavar=metavar,
            help=text,
        )
    add_inference_options(parser)

    output = parser.add_argument_group("output")
    output.add_argument("--rgb", action="store_true", help="score RGB instead of luma")
    formats = output.add_mutually_exclusive_group()
    for name in ("Markdown", "LaTeX", "CSV", "JSON"):
        formats.add_argument(
            f"--{name.lower()}",
            action="store_const",
            dest="table_format",
            const=name.lower(),
            help=f"print the table as {name}",
        )
    output.add_argument("--report", type=Path, metavar="FILE", help="write an HTML report")
    output.add_argument(
        "--figure", type=Path, metavar="FILE", help="write a PNG, JPEG, PDF or SVG with insets"
    )
    output.add_argument(
        "--figure-image",
        action="append",
        dest="figure_images",
        default=[],
        metavar="NAME",
        help="a rainy image for the figure; may be repeated (default: each dataset's first)",
    )
    output.add_argument(
        "--overwrite", action="store_true", help="replace an existing report or figure"
    )
    parser.set_defaults(methods=[], table_format="text")


def run_command(options: Namespace) -> None:
    from derainmodels.evaluation.api import MethodSource, run_comparison
    from derainmodels.evaluation.tables import FORMATTERS

    sources = [MethodSource(**{"reference": DEFAULT_MODEL} | x) for x in options.methods or [{}]]
    forwarded = {name: getattr(options, name) for name in _FORWARDED_OPTIONS}
    print(FORMATTERS[options.table_format](run_comparison(options.datasets, sources, **forwarded)))
