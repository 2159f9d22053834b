"""Configuration types and defaults. Importing this module does not import torch."""

from typing import Annotated

from msgspec import Meta, Struct

DEFAULT_MODEL = "semi-raingan-lite"
PRECISIONS = ("float32", "float16", "bfloat16")

NonNegativeInt = Annotated[int, Meta(ge=0)]
PositiveInt = Annotated[int, Meta(ge=1)]
NonNegativeFloat = Annotated[float, Meta(ge=0)]
Probability = Annotated[float, Meta(ge=0, le=1)]


class Config(Struct, frozen=True, forbid_unknown_fields=True):
    """A typed, immutable table of a recipe or a weights file. A misspelt key is an error."""
