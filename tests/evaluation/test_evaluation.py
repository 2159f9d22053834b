import csv
import io
import json
import os
import shutil

import pytest
import torch
from markdown_it import MarkdownIt
from PIL import Image
from torch import nn

from derainmodels import DerainError, metrics
from derainmodels.evaluation.api import evaluate_model
from derainmodels.evaluation.escaping import escape_latex, escape_markdown
from derainmodels.evaluation.evaluator import Example
from derainmodels.evaluation.figures import select_inset_region
from derainmodels.io.images import read_rgb, write_image
from tests.samples import load_photo

MARKUP_NAME = '=<b>*a_b*|"é" & $x^$ 50% #1 \\x{}'


class Darken(nn.Conv2d):
    """Subtracts `levels` from every sample."""

    def __init__(self, levels=5):
        super().__init__(3, 3, 1)
        nn.init.dirac_(self.weight)
        nn.init.constant_(self.bias, -levels / 255)


def write_flat_pairs(root, errors, channel_count=3):
    """Pair N has a clean level of 100, and a rainy level of `100 + errors[N]`."""
    for index, error in enumerate(errors):
        for role, level in (("input", 100 + error), ("target", 100)):
            image = torch.full((channel_count, 48, 64), level / 255)
            write_image(root / role / f"{index}.png", image)
    return root


@pytest.fixture
def comparison_arguments(tmp_path):
    """Two datasets with equal file names; the input, a model, and perfect results."""
    for name, error in (("light", 10), ("heavy", 40)):
        write_flat_pairs(tmp_path / name, [error, error])
        shutil.copytree(tmp_path / name / "target", tmp_path / "oracle" / name)
    methods = "--model", "none", "--model", f"{__file__}:Darken", "--label", "darken"
    results = "--results", tmp_path / "oracle", "--label", MARKUP_NAME
    return "eval", tmp_path / "light", tmp_path / "heavy", *methods, *results


def test_eval_scores_what_run_writes(run_derain, paired_directory, tmp_path):
    def evaluate(*options):
        return json.loads(run_derain("eval", paired_directory, "--json", *options))

    unprocessed, model = evaluate("--model", "none"), evaluate("--scale", 1)
    images = [
        metrics.luma(read_rgb(paired_directory / x / "0.png")[None]) for x in ("input", "target")
    ]
    assert list(model) == ["images", "psnr", "ssim", "vif", "protocol", "per_image"]
    assert unprocessed["per_image"][0]["psnr"] == pytest.approx(metrics.psnr(*images).item())
    assert unprocessed["images"] == 6
    assert "luma" in unprocessed["protocol"]
    assert "RGB" in evaluate("--model", "none", "--rgb")["protocol"]
    assert model["protocol"].endswith("scale 1")
    assert model["psnr"] > unprocessed["psnr"]
    assert evaluate_model(paired_directory, scale=1) == model

    run_derain("run", paired_directory / "input", "-o", tmp_path, "--scale", 1)
    assert evaluate("--results", tmp_path)["per_image"] == model["per_image"]
    write_image(tmp_path / "2.png", load_photo(50, 50))
    assert "2.png: its result is 50×50" in run_derain(
        "eval", paired_directory, "--results", tmp_path, status=1
    )
    (tmp_path / "1.png").unlink()
    assert "input/1.png" in run_derain("eval", paired_directory, "--results", tmp_path, status=1)


def test_protocol_states_the_default_scale(tmp_path):
    assert evaluate_model(write_flat_pairs(tmp_path, [10]))["protocol"].endswith("scale auto")


def test_greyscale_pair_is_scored_as_stored(tmp_path):
    grey = write_flat_pairs(tmp_path / "grey", [10], channel_count=1)
    color = write_flat_pairs(tmp_path / "color", [10])
    assert evaluate_model(grey, "none")["psnr"] == pytest.approx(28.13, abs=0.005)
    assert evaluate_model(grey, results=color / "input")["psnr"] == pytest.approx(28.13, abs=0.005)
    assert evaluate_model(grey, Darken(5))["psnr"] == pytest.approx(34.15, abs=0.005)
    assert evaluate_model(color, "none")["psnr"] == pytest.approx(29.45, abs=0.005)


def test_explicit_clean_directory(run_derain, paired_directory):
    output = run_derain(
        "eval",
        paired_directory / "input",
        "--clean",
        paired_directory / "target",
        "--model",
        "none",
    )
    assert "mean of 6" in output


def test_json_and_csv_hold_every_method_on_every_dataset(run_derain, comparison_arguments):
    records = json.loads(run_derain(*comparison_arguments, "--json", "--rgb"))["results"]
    assert [(x["method"], x["dataset"], round(x["psnr"], 2)) for x in records] == [
        ("input", "light", 28.13),
        ("input", "heavy", 16.09),
        ("darken", "light", 34.15),
        ("darken", "heavy", 17.25),
        (MARKUP_NAME, "light", 100),
        (MARKUP_NAME, "heavy", 100),
    ]
    assert (records[2]["parameters"], records[2]["flops"]) == (12, 2 * 9 * 256**2)
    assert [x["seconds_per_image"] is None for x in records[::2]] == [True, False, True]
    rows = list(csv.DictReader(io.StringIO(run_derain(*comparison_arguments, "--csv", "--rgb"))))
    assert [float(x["psnr"]) for x in rows] == pytest.approx([x["psnr"] for x in records])
    assert rows[-1]["method"] == f"'{MARKUP_NAME}"


def test_tables_mark_the_best_and_keep_names_literal(run_derain, comparison_arguments):
    text = run_derain(*comparison_arguments).splitlines()
    assert text[0].split() == ["light", "heavy"]
    assert text[5].startswith(MARKUP_NAME) and text[5].count("*100.00") == 2

    markdown = MarkdownIt("commonmark").enable("table")
    html = markdown.render(run_derain(*comparison_arguments, "--markdown"))
    assert html.count("<strong>100.00</strong>") == 2 and "<strong>29.45" not in html
    assert "=&lt;b&gt;*a_b*|&quot;é&quot; &amp; $x^$ 50% #1 \\x{}</td>" in html

    latex = run_derain(*comparison_arguments, "--latex").splitlines()
    assert [row.replace(r"\&", "").count("&") for row in latex[7:10]] == [9, 9, 9]
    assert latex[9].startswith(escape_latex(MARKUP_NAME) + r" & \textbf{100.00}")


def test_escaping():
    assert escape_latex("[a]_b--%\\") == r"{[}a]\_b-{}-\%\textbackslash{}"
    assert escape_markdown(os.fsdecode(b"[a](b)\n\xff")) == r"\[a\](b)\\n\\udcff"


def test_csv_keeps_image_names_literal(run_derain, tmp_path):
    write_image(tmp_path / '=SUM(1,"é").png', load_photo(48, 128))
    text = run_derain("eval", tmp_path, "--model", "none", "--rainy-side", "left", "--csv")
    names = [row["image"] for row in csv.DictReader(io.StringIO(text))]
    assert names == ['./=SUM(1,"é").png', "mean"]


def test_one_result_cannot_serve_two_datasets(comparison_arguments, tmp_path):
    with pytest.raises(DerainError, match="matches both"):
        evaluate_model(comparison_arguments[1:3], results=tmp_path / "oracle" / "light")


def test_weights_apply_to_the_preceding_model(run_derain, tmp_path):
    torch.save(Darken(10).state_dict(), tmp_path / "ten.pt")
    model = "--model", f"{__file__}:Darken"
    arguments = *model, "--weights", tmp_path / "ten.pt", *model, *model
    output = run_derain("eval", write_flat_pairs(tmp_path / "pairs", [10]), *arguments, "--json")
    records = json.loads(output)["results"]
    assert [round(x["psnr"]) for x in records] == [100, 35, 35]
    assert len({x["method"] for x in records}) == 3


def test_figure_is_written_and_replaces_no_file(run_derain, comparison_arguments, tmp_path):
    arguments = *comparison_arguments, "--figure", tmp_path / "figure.png"
    assert "9.png" in run_derain(*arguments, "--figure-image", "9.png", status=1)
    run_derain(*arguments, "--figure-image", "1.png")
    with Image.open(tmp_path / "figure.png") as figure:
        levels = {color[0] for count, color in figure.getcolors(1 << 16) if count > 10_000}
    assert levels == {255, 100, 105, 110, 135, 140}  # The page, and each panel's level.
    assert "exists" in run_derain(*arguments, status=1)


def test_inset_covers_the_error():
    clean = torch.zeros(3, 100, 200, dtype=torch.uint8)
    rainy = clean.clone()
    rainy[:, 70:74, 150:154] = 200
    top, left, side = select_inset_region(Example("", rainy, clean, {}))
    assert rainy[:, top : top + side, left : left + side].sum() == rainy.sum()
