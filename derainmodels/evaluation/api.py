"""`evaluate_model`, and the steps that it shares with `derain eval`."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from derainmodels.config import DEFAULT_MODEL
from derainmodels.data.image_pairs import Pair, Side
from derainmodels.data.layouts import find_pairs
from derainmodels.errors import DerainError, require_extra
from derainmodels.evaluation import html_report
from derainmodels.evaluation.evaluator import Comparison, compare_methods
from derainmodels.evaluation.methods import Dataset, Method, ModelMethod, ResultsMethod
from derainmodels.evaluation.tables import convert_to_dict
from derainmodels.inference.derainer import Derainer
from derainmodels.inference.temporal.api import MAX_LOOKAHEAD
from derainmodels.io.files import sort_naturally

type PathLike = str | os.PathLike[str]

_FIGURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".pdf", ".svg")


class MethodSource(NamedTuple):
    """A model or a results directory that is yet to be loaded."""

    #: A `Derainer`, what one takes as its model, `"none"`, or a results directory.
    reference: Any
    is_results: bool = False
    weights: PathLike | None = None
    label: str | None = None


def evaluate_model(
    datasets: PathLike | Sequence[PathLike],
    model: Any = None,
    *,
    weights: PathLike | None = None,
    results: PathLike | Sequence[PathLike] | Mapping[str, PathLike] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Score methods on paired datasets, and return what `derain eval --json` prints.

    Args:
        datasets: one dataset's directory, or several.
        model: what `Derainer` takes as its model, a `Derainer`, or `"none"` for the unprocessed
            input; or several of these, as a list or as a mapping from their labels. By default
            the default model, unless `results` is given.
        weights: the weights of a single `model`.
        results: one or several directories of other tools' results, given in the same ways.
        options: the options of `derain eval`: `clean`, `rainy_side`, `clip`, `lookahead`, `rgb`,
            `report`, `figure`, `figure_images`, `overwrite`, `device`, `precision` and `scale`.
    """
    sources = [MethodSource(x, False, weights, label) for label, x in _list_labeled(model)]
    if weights is not None and len(sources) > 1:
        raise DerainError("weights applies to a single model; give each model as a Derainer")
    if not sources and (weights is not None or not results):
        sources = [MethodSource(DEFAULT_MODEL, weights=weights)]
    sources += [MethodSource(x, True, label=label) for label, x in _list_labeled(results)]
    paths = [path for _, path in _list_labeled(datasets)]
    return convert_to_dict(run_comparison(paths, sources, **options))


def run_comparison(
    dataset_paths: Sequence[PathLike],
    sources: Sequence[MethodSource],
    *,
    clean: PathLike | None = None,
    rainy_side: Side | None = None,
    clip: bool = False,
    lookahead: int = MAX_LOOKAHEAD,
    rgb: bool = False,
    report: PathLike | None = None,
    figure: PathLike | None = None,
    figure_images: Sequence[str] = (),
    overwrite: bool = False,
    **derainer_options: Any,
) -> Comparison:
    """Load the datasets and methods, score them, and write the `report` and the `figure`."""
    for path in filter(None, (report, figure)):
        if Path(path).is_dir() or (Path(path).exists() and not overwrite):
            raise DerainError(f"{path}: exists; choose another name, or allow overwriting")
    if figure:
        if Path(figure).suffix.lower() not in _FIGURE_SUFFIXES:
            raise DerainError(f"{figure}: expected a suffix in {', '.join(_FIGURE_SUFFIXES)}")
        with require_extra("figures"):
            from derainmodels.evaluation.figures import write_figure

    datasets = _load_datasets(dataset_paths, clean, rainy_side, clip)
    example_pairs = _select_pairs(datasets, figure_images) if figure else []
    methods = [_load_method(x, lookahead if clip else None, derainer_options) for x in sources]
    _number_duplicates(methods)
    comparison = compare_methods(
        datasets,
        methods,
        rgb=rgb,
        worst_count=html_report.EXAMPLE_COUNT if report else 0,
        example_pairs=example_pairs,
    )
    if report:
        html_report.write_report(comparison, Path(report))
    if figure:
        write_figure(comparison, Path(figure))
    return comparison


def _list_labeled(value: Any) -> list[tuple[str | None, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    values = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return [(None, x) for x in values]


def _load_datasets(
    paths: Sequence[PathLike], clean: PathLike | None, rainy_side: Side | None, clip: bool
) -> list[Dataset]:
    if not paths or (clean and len(paths) > 1):
        raise DerainError(f"expected one dataset{'' if clean else ' or more'}, not {len(paths)}")
    absolute_paths = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 (keeps links)
    names = [path.name for path in absolute_paths]
    datasets = []
    for path, absolute_path in zip(paths, absolute_paths, strict=True):
        clean_directory = Path(clean) if clean else None
        pairs = find_pairs(Path(path), "test", rainy_side, clean_directory=clean_directory)
        if clip:
            by_path = {pair.rainy.path: pair for pair in pairs}
            pairs = [by_path[frame_path] for frame_path in sort_naturally(by_path)]
        name = absolute_path.name
        if names.count(name) > 1:
            name = f"{absolute_path.parent.name}/{name}"
        datasets.append(Dataset(name, absolute_path, pairs))
    return datasets


def _select_pairs(datasets: Sequence[Dataset], image_names: Sequence[str]) -> list[Pair]:
    """Return the pairs with these rainy paths or path endings; by default each dataset's first."""
    pairs = [] if image_names else [dataset.pairs[0] for dataset in datasets]
    for name in image_names:
        matches = [x for y in datasets for x in y.pairs if f"/{x.rainy.path}".endswith(f"/{name}")]
        if not matches:
            raise DerainError(f"{name}: no dataset has a rainy image of this name")
        pairs += matches
    return pairs


def _load_method(source: MethodSource, lookahead: int | None, options: dict[str, Any]) -> Method:
    reference, label = source.reference, source.label
    if source.is_results:
        return ResultsMethod(label or _get_short_name(reference), Path(reference))
    if isinstance(reference, str) and reference == "none":
        return Method(label or "input")
    if isinstance(reference, Derainer):
        return ModelMethod(label or reference.spec.name, reference, lookahead)
    derainer = Derainer(reference, weights=source.weights, **options)
    is_named = isinstance(reference, str | os.PathLike)
    name = _get_short_name(source.weights or reference) if is_named else derainer.spec.name
    return ModelMethod(label or name, derainer, lookahead)


def _get_short_name(reference: PathLike) -> str:
    """A relative path as given; of an absolute one, which a table should not publish, its end."""
    path = Path(reference)
    if not path.is_absolute():
        return path.as_posix()
    return f"{path.parent.name}/{path.name}" if path.stem == "model" else path.name


def _number_duplicates(methods: Sequence[Method]) -> None:
    counts: Counter[str] = Counter()
    for method in methods:
        counts[method.name] += 1
        if counts[method.name] > 1:
            method.name += f" ({counts[method.name]})"
