import re
import subprocess
import sys

import pytest

from derainmodels.cli.parser import create_parser
from derainmodels.models import complexity
from tests.samples import write_pairs


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "derainmodels", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "synth" in done.stdout
    assert "torch" not in done.stderr


def test_info_lists_backends_and_models(run_derain, monkeypatch):
    monkeypatch.setattr(complexity, "FLOP_IMAGE_SIZE", 32)
    output = run_derain("info")
    assert "cpu        ready" in output
    assert re.search(r"dr-net +0\.74 M parameters +1\.50 GFLOPs", output)


@pytest.mark.parametrize(
    "arguments",
    [("run", "a", "--scale", x) for x in ("0.5", "nan", "big", "2,")]
    + [("export", "--size", "0x5")],
)
def test_invalid_values_are_refused_by_the_parser(arguments, capsys):
    with pytest.raises(SystemExit):
        create_parser().parse_args([*arguments, "-o", "b"])
    assert re.fullmatch(rf".*{arguments[-2]}: expected .*\n", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--strength", 2), "between 0 and 1"),
        (("--device", "abacus"), "abacus"),
        (("--model", "x"), "bundled"),
    ],
)
def test_user_errors_are_one_line(options, cause, run_derain, tmp_path):
    assert cause in run_derain(
        "run", write_pairs(tmp_path, 1) / "input", "-o", tmp_path / "o", *options, status=1
    )
