from functools import partial

import pytest

from derainmodels.inference.derainer import Derainer
from tests.io.helpers import DARKEN, MEDIA, run_command


@pytest.fixture
def run(capsys):
    return partial(run_command, capsys)


@pytest.fixture
def convert(run, tmp_path):
    """Runs the command on a path or a fixture's name. Returns the output and the messages."""

    def convert_file(source, suffix=None, options=DARKEN, status=0):
        source = MEDIA / source
        target = tmp_path / "output" / source.with_suffix(suffix or source.suffix).name
        return target, run(source, "-o", target, *options, status=status)

    return convert_file


@pytest.fixture
def rain_free(monkeypatch):
    """Makes the detector find no rain."""
    monkeypatch.setattr(Derainer, "select_scales", lambda *arguments: ())
