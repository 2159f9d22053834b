"""A comparison as text, Markdown, LaTeX, CSV or JSON.

With one dataset and one method, text, CSV and JSON list every image. Otherwise, and in the other
formats, each method has one row.
"""

import csv
import io
import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tabulate import tabulate

from derainmodels.evaluation.escaping import (
    escape_csv,
    escape_latex,
    escape_markdown,
    escape_unprintable,
)
from derainmodels.evaluation.evaluator import METRICS, Comparison, Result, Scores
from derainmodels.models.complexity import FLOP_IMAGE_SIZE

COST_HEADERS = ("Params (M)", "GFLOPs", "ms/image")


class Cell(NamedTuple):
    text: str
    is_best: bool = False


def format_score(metric: str, score: float) -> str:
    return f"{score:.2f}" if metric == "psnr" else f"{score:.4f}"


def build_summary_rows(comparison: Comparison) -> dict[str, list[Cell]]:
    """For each method's name: a cell per dataset and metric, then one per `COST_HEADERS`."""
    methods = comparison.methods
    rows: dict[str, list[Cell]] = {method.name: [] for method in methods}
    for dataset in comparison.datasets:
        for metric in METRICS:
            means = [comparison.results[dataset, method].means[metric] for method in methods]
            best = format_score(metric, max(means))
            for row, mean in zip(rows.values(), means, strict=True):
                text = format_score(metric, mean)
                row.append(Cell(text, text == best and len(methods) > 1))
    for method, row in zip(methods, rows.values(), strict=True):
        seconds = [x for y in comparison.datasets for x in comparison.results[y, method].seconds]
        costs = *method.measure_complexity(), Result(seconds=seconds).seconds_per_image
        for cost, unit, digits in zip(costs, (1e6, 1e9, 1e-3), (3, 2, 1), strict=True):
            row.append(Cell("-" if cost is None else f"{cost / unit:.{digits}f}"))
    return rows


def get_caption(comparison: Comparison) -> str:
    return (
        f"Protocol: {comparison.get_protocol()}. FLOPs: the network on one "
        f"{FLOP_IMAGE_SIZE}x{FLOP_IMAGE_SIZE} image. Time: the median, without file access."
    )


def convert_to_dict(comparison: Comparison) -> dict[str, Any]:
    """Return what `format_json` prints."""
    records = []
    for method in comparison.methods:
        complexity = (None, None) if _is_single(comparison) else method.measure_complexity()
        for dataset in comparison.datasets:
            result = comparison.results[dataset, method]
            scores = {
                "images": len(result.scores),
                **result.means,
                "protocol": comparison.get_protocol(method),
                "per_image": [{"image": name} | row for name, row in result.scores.items()],
            }
            if _is_single(comparison):
                return scores
            costs = zip(
                ("parameters", "flops", "seconds_per_image"),
                (*complexity, result.seconds_per_image),
                strict=True,
            )
            records.append({"method": method.name, "dataset": dataset.name, **dict(costs)} | scores)
    return {"results": records}


def format_json(comparison: Comparison) -> str:
    return json.dumps(convert_to_dict(comparison), indent=2)


def format_csv(comparison: Comparison) -> str:
    if _is_single(comparison):
        (result,) = comparison.results.values()
        # "./" keeps a name the same path.
        records = [
            {"image": escape_csv(name, "./"), **row, "protocol": comparison.get_protocol()}
            for name, row in [*result.scores.items(), ("mean", result.means)]
        ]
    else:
        records = convert_to_dict(comparison)["results"]
        for record in records:
            del record["per_image"]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(records[0])
    writer.writerows(map(_format_csv_field, record.values()) for record in records)
    return text.getvalue().rstrip("\n")


def _format_csv_field(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6f}"
    return escape_csv(value) if isinstance(value, str) else value


def format_text(comparison: Comparison) -> str:
    if _is_single(comparison):
        (result,) = comparison.results.values()
        scores = [*result.scores.items(), (f"mean of {len(result.scores)}", result.means)]
        rows = [[escape_unprintable(name), *_format_scores(row)] for name, row in scores]
        table = _align_columns(["", *map(str.upper, METRICS)], rows, "plain")
        return f"{table}\nProtocol: {comparison.get_protocol()}."
    headers = [
        f"{escape_unprintable(dataset.name) if index == 0 else ''}\n{metric.upper()}"
        for dataset in comparison.datasets
        for index, metric in enumerate(METRICS)
    ]
    headers = ["\nMethod", *headers, *(f"\n{header}" for header in COST_HEADERS)]
    table = _align_columns(headers, _format_rows(comparison, escape_unprintable, "*{}"), "simple")
    return f"{table}\n* Best. {escape_unprintable(get_caption(comparison))}"


def format_markdown(comparison: Comparison) -> str:
    headers = [
        f"{escape_markdown(dataset.name)} {metric.upper()}"
        for dataset in comparison.datasets
        for metric in METRICS
    ]
    rows = _format_rows(comparison, escape_markdown, "**{}**")
    table = _align_columns(["Method", *headers, *COST_HEADERS], rows, "pipe")
    return f"{table}\n\n{escape_markdown(get_caption(comparison))}"


def format_latex(comparison: Comparison) -> str:
    """A `tabular` environment for the booktabs package."""
    metric_headers = [metric.upper() for metric in METRICS]
    span = len(metric_headers)
    groups = [
        rf"\multicolumn{{{span}}}{{c}}{{{escape_latex(dataset.name)}}}"
        for dataset in comparison.datasets
    ]
    headers = ["Method", *metric_headers * len(groups), *COST_HEADERS]
    rows = _format_rows(comparison, escape_latex, r"\textbf{{{}}}")

    def join_cells(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    lines = [
        f"% {escape_latex(get_caption(comparison))}",
        rf"\begin{{tabular}}{{l{'r' * (len(headers) - 1)}}}",
        r"\toprule",
        join_cells(["", *groups]),
        " ".join(
            rf"\cmidrule(lr){{{2 + span * i}-{1 + span * (i + 1)}}}" for i in range(len(groups))
        ),
        join_cells(headers),
        r"\midrule",
        *map(join_cells, rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines)


FORMATTERS = {
    "text": format_text,
    "markdown": format_markdown,
    "latex": format_latex,
    "csv": format_csv,
    "json": format_json,
}


def _is_single(comparison: Comparison) -> bool:
    return len(comparison.results) == 1


def _format_scores(scores: Scores) -> list[str]:
    return [format_score(metric, score) for metric, score in scores.items()]


def _format_rows(
    comparison: Comparison, escape: Callable[[str], str], best_template: str
) -> list[list[str]]:
    return [
        [escape(name), *(best_template.format(x.text) if x.is_best else x.text for x in cells)]
        for name, cells in build_summary_rows(comparison).items()
    ]


def _align_columns(headers: list[str], rows: list[list[str]], style: str) -> str:
    alignments = ["left"] + ["right"] * (len(headers) - 1)
    return tabulate(rows, headers, style, disable_numparse=True, colalign=alignments)
