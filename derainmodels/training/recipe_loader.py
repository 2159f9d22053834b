"""Reads recipes from TOML, and resolves their `base` chains and overrides."""

import math
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import msgspec

from derainmodels.config import DEFAULT_MODEL
from derainmodels.errors import DerainError
from derainmodels.models import serialization
from derainmodels.models.architectures import ARCHITECTURES, ModelConfig, get_config
from derainmodels.training.recipe import Recipe

type Table = dict[str, Any]
#: Strings such as `"loss.cycle=0"`, or a mapping such as `{"loss.cycle": 0}`.
type Overrides = Sequence[str] | Mapping[str, Any]

#: Keys that may differ from the checkpoint's on resume. None changes what the stored state means.
ADJUSTABLE_KEYS = (
    "steps",
    "max_seconds",
    "pixels_per_pass",
    "precision",
    "cuda_graph",
    "log_every",
    "save_every",
    "vgg",
    "init",
    "teacher",
    "data.buffer",
    "data.cache_megabytes",
    "optimizer.rate",
    "optimizer.discriminator_rate",
    "optimizer.clip",
)
_PATH_KEYS = ("init", "teacher", "vgg")


@dataclass(frozen=True)
class RecipeRequest:
    """What the user wrote: `changes`, from files and overrides, to the built-in recipe `base`."""

    base: str | None
    changes: Table


def read_builtin_recipes() -> dict[str, Table]:
    return _read_toml(Path(__file__).with_name("recipes.toml"))


def read_recipe(name_or_path: str | Path, overrides: Overrides = ()) -> Recipe:
    """A built-in recipe or a TOML file with `overrides`, for a built-in architecture."""
    table, architecture = expand_request(parse_request(name_or_path, overrides))
    init = table.get("init")
    return create_recipe(table, get_config(serialization.load(str(init))) if init else architecture)


def parse_request(
    name_or_path: str | PathLike[str] | None, overrides: Overrides = ()
) -> RecipeRequest:
    base, changes = (
        (None, {}) if name_or_path is None else _read_files(fspath(name_or_path), Path(), ())
    )
    items = overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides)
    for dotted_key, value in items:
        for key in reversed(dotted_key.split(".")):
            value = {key: str(value) if isinstance(value, Path) else value}
        changes = _merge_tables(changes, value)
    return RecipeRequest(base, changes)


def expand_request(request: RecipeRequest) -> tuple[Table, ModelConfig]:
    """`request` merged onto its built-in bases, and the architecture at their root."""
    recipes, table = read_builtin_recipes(), request.changes
    name = request.base or DEFAULT_MODEL
    while True:
        builtin = dict(recipes[name])
        base = builtin.pop("base", None)
        table = _merge_tables(builtin, table)
        if base is None:
            return table, ARCHITECTURES.get(name, ARCHITECTURES[DEFAULT_MODEL])
        name = base


def create_recipe(table: Table, architecture: ModelConfig | None) -> Recipe:
    """Validate `table`. Its `model` keys change `architecture`, which is None if not built in."""
    if architecture is None and table.get("model"):
        raise DerainError("recipe: the `model` keys apply only to the built-in architectures")
    return _convert_table(_merge_tables({"model": msgspec.to_builtins(architecture)}, table))


def update_recipe(stored: Recipe, changes: Table) -> Recipe:
    """A checkpoint's recipe with `changes`, which must be limited to `ADJUSTABLE_KEYS`."""
    updated = _convert_table(_merge_tables(msgspec.to_builtins(stored), changes))
    before, after = (flatten_table(msgspec.to_builtins(x)) for x in (stored, updated))
    for key, value in after.items():
        if key not in ADJUSTABLE_KEYS and before.get(key) != value:
            raise DerainError(
                f"cannot resume with {key} = {value}: the run was trained with {before.get(key)}"
            )
    return updated


def flatten_table(table: Table, prefix: str = "") -> Table:
    """The values of nested tables by their dotted keys."""
    flat: Table = {}
    for key, value in table.items():
        is_table = isinstance(value, dict)
        flat |= flatten_table(value, f"{prefix}{key}.") if is_table else {prefix + key: value}
    return flat


def _convert_table(table: Table) -> Recipe:
    for key, value in flatten_table(table).items():
        if isinstance(value, float) and not math.isfinite(value):
            raise DerainError(f"recipe: {key} is {value}, expected a finite number")
    try:
        return msgspec.convert(table, Recipe)
    except msgspec.ValidationError as error:
        raise DerainError(f"recipe: {str(error).replace('$.', '')}") from error


def _read_files(name: str, directory: Path, children: tuple[Path, ...]) -> tuple[str, Table]:
    """The built-in recipe at the end of a chain of files, and the files' merged tables."""
    recipes, path = read_builtin_recipes(), directory / name
    if name in recipes:
        return name, {}
    if not path.is_file():
        raise DerainError(f"{path}: neither a file nor a built-in recipe ({', '.join(recipes)})")
    if path.resolve() in children:
        raise DerainError(f"{path}: is its own `base`")
    table = _read_toml(path)
    for key in _PATH_KEYS:
        if isinstance(value := table.get(key), str) and value:
            table[key] = _resolve_path(value, path.parent)
    base_name = str(table.pop("base", DEFAULT_MODEL))
    base, base_table = _read_files(base_name, path.parent, (*children, path.resolve()))
    return base, _merge_tables(base_table, table)


def _resolve_path(value: str, directory: Path) -> str:
    """`value` relative to the recipe's `directory`, or else to the working directory."""
    if value in serialization.get_bundled_weights():
        return value
    path = directory / value
    return str(path) if path.exists() or not Path(value).exists() else value


def _read_toml(path: Path) -> Table:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise DerainError(f"{path}: not TOML in UTF-8: {error}") from error


def _parse_override(override: str) -> tuple[str, Any]:
    key, separator, text = override.partition("=")
    if not separator:
        raise DerainError(f"recipe override {override!r}: expected KEY=VALUE")
    try:
        return key.strip(), tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), text  # A string whose quotes the shell has removed.


def _merge_tables(base: Table, changes: Table) -> Table:
    merged = dict(base)
    for key, value in changes.items():
        is_nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge_tables(base[key], value) if is_nested else value
    return merged
