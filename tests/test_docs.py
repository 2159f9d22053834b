"""The examples of this manual and of the released one run, and links resolve."""

import json
import re
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import derainmodels
from derainmodels.cli.main import main
from derainmodels.cli.parser import create_parser
from derainmodels.io.images import read_rgb, write_image
from derainmodels.training.recipe_loader import read_recipe
from docs import api_reference
from tests.samples import add_test_rain, load_photo, write_pairs

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CUSTOM_MODELS = ROOT / "docs/custom-models.md"
RELEASED_PAGES = (ROOT / "tests/fixtures/released_manual.md").read_text().split("\n## ")[1:]
# Inputs that only the reader has. Commands that name one are parsed but not run.
EXTERNAL_INPUT = re.compile(r"Rain\w|CID22|Mix200|\bmy-|\bDIR\b|\.(mp4|mov|mkv|pth)\b|--clip")


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for name in ("rainy.jpg", "photos/a.jpg", "photos/b.png"):
        write_image(Path(name), add_test_rain(load_photo(49, 65)))


def run_command(line):
    arguments = shlex.split(line, comments=True)
    options = create_parser().parse_args(arguments)
    if options.command == "train" and options.recipe:
        read_recipe(options.recipe, [x for x in options.set if not x.endswith(".safetensors")])
    if not EXTERNAL_INPUT.search(line) and (".onnx" not in line or find_spec("onnxruntime")):
        assert main([*arguments, *["--workers", "0"] * (options.command == "train")]) == 0, line


def run_examples(text):
    namespace = {}
    if not re.search(r"derain synth .*-o pairs\b", text):
        write_pairs(Path("pairs"), 2)
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.S):
        if file_name := re.match(r"# (\w+\.py)\n", code):
            Path(file_name[1]).write_text(code)
        elif language == "python" and ("onnxruntime" not in code or find_spec("onnxruntime")):
            exec(code, namespace)
        elif language == "toml":
            Path("recipe.toml").write_text(code)
            read_recipe("recipe.toml")
        for line in re.findall(r"(?:^derain|-m derainmodels) (.*)", code.replace("\\\n", ""), re.M):
            run_command(line)


@pytest.mark.parametrize("page", [x for x in PAGES if x != CUSTOM_MODELS], ids=lambda x: x.name)
def test_examples_run(page, example_directory):
    run_examples(page.read_text())


@pytest.mark.parametrize("text", RELEASED_PAGES, ids=lambda text: text.split()[0])
def test_released_examples_run(text, example_directory):
    run_examples(text)


def test_a_custom_network_goes_through_every_command(example_directory, run_derain, capsys):
    run_examples(CUSTOM_MODELS.read_text())
    capsys.readouterr()
    assert read_rgb(Path("clean.png")).shape == (3, 49, 65)
    weights = "runs/net/model.safetensors"
    derainer = derainmodels.Derainer("network.py:Network", weights=weights)
    large = torch.rand(1, 3, 333, 1901)  # Tiled.
    expected = derainer.model(torch.nn.functional.pad(large, (0, 1, 0, 1), "replicate"))
    torch.testing.assert_close(derainer(large), expected[..., :-1, :-1].clamp(0, 1))

    model_options = "--model", "network.py:Network", "--weights", weights
    run_derain("run", "pairs/input", "-o", "rainy.mp4", *model_options)
    run_derain("run", "rainy.mp4", "-o", "clean.mp4", *model_options)
    assert Path("clean.mp4").stat().st_size

    pytest.importorskip("onnxruntime")
    original, exported = (
        json.loads(run_derain("eval", "pairs", "--json", *options))["psnr"]
        for options in (model_options, ("--model", "net.onnx"))
    )
    assert exported == pytest.approx(original, abs=1e-3)


def test_the_api_reference_is_current():
    page = api_reference.PAGE.read_text()
    assert page == api_reference.render_page(), "run: python -m docs.api_reference"


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in list_anchors(target), f"{name}#{anchor}"
