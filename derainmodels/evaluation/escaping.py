"""Keeps file names and labels literal in each output format."""

import re

_LATEX = {character: rf"\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    # After a line break, these would be read as its options.
    "[": "{[}",
    "*": "{*}",
}


def escape_unprintable(text: str) -> str:
    """Spell out control characters and undecodable bytes, as Python's `repr` does."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$@:]|(?<=www)\.", r"\\\g<0>", escape_unprintable(text))


def escape_latex(text: str) -> str:
    escaped = "".join(_LATEX.get(character, character) for character in escape_unprintable(text))
    return re.sub(r"([-'])(?=\1)", r"\1{}", escaped)  # No dash or quote ligatures.


def escape_csv(text: str, prefix: str = "'") -> str:
    """Put `prefix` before text that a spreadsheet would evaluate as a formula."""
    text = text.encode(errors="backslashreplace").decode()
    return prefix + text if re.match(r"\s*[-=+@]|[\t\r]", text) else text
