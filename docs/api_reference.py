"""Writes the reference section of python-api.md from signatures and docstrings."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import derainmodels
from derainmodels.config import Config
from derainmodels.inference.derainer import DerainResult

PAGE = Path(__file__).with_name("python-api.md")
MARKER = "Generated from the source by `python -m docs.api_reference`.\n"
METHODS = {
    "Derainer": ("process_pixels", "process_frames", "select_scales"),
    "SemiRainGAN": ("predict",),
}


class _Text(str):
    __repr__ = str.__str__


def list_public_objects() -> Iterator[tuple[str, Any]]:
    """Functions first, then classes with their methods."""
    for name in sorted(derainmodels.__all__, key=lambda name: (name[0].isupper(), name.lower())):
        value = getattr(derainmodels, name)
        if inspect.ismodule(value):
            yield from ((f"{name}.{member}", getattr(value, member)) for member in value.__all__)
            continue
        yield name, value
        yield from (
            (f"{name}.{method}", getattr(value, method)) for method in METHODS.get(name, ())
        )
        if name == "Derainer":
            yield "DerainResult", DerainResult


def format_signature(name: str, value: Any) -> str:
    if inspect.isclass(value) and issubclass(value, Exception):
        return f"class {name}({value.__base__.__name__})"
    parameters = []
    for parameter in inspect.signature(value).parameters.values():
        default = parameter.default
        if isinstance(default, Config):
            default = _Text(f"{type(default).__name__}()")
        if parameter.name != "self":
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return textwrap.fill(f"{name}{inspect.Signature(parameters)}", 96, subsequent_indent="    ")


def format_docstring(value: Any) -> str:
    """Google-style `Args:` and `Attributes:` sections become lists."""
    text = re.sub(r"^(Args|Attributes):\n", "", inspect.cleandoc(value.__doc__), flags=re.M)
    text = re.sub(r"^    (\w+): ", r"- `\1`: ", text, flags=re.M)
    return re.sub(r"^ {8}", "  ", text, flags=re.M)


def format_section(name: str, value: Any) -> str:
    signature, docstring = format_signature(name, value), format_docstring(value)
    return f"\n### {name}\n\n```text\n{signature}\n```\n\n{docstring}\n"


def render_page() -> str:
    sections = (format_section(name, value) for name, value in list_public_objects())
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "".join(sections)


if __name__ == "__main__":
    PAGE.write_text(render_page())
