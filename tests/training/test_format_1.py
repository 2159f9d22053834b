"""Files in fixtures/format_1 were written by version 0.1.0, and must keep working.

`run` stopped at step 2 of 4. `expected_log.csv` is that version's log after it resumed the run.
"""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import derainmodels
from derainmodels.training import recipe_loader
from derainmodels.training.checkpoint import load_checkpoint
from tests.training.helpers import read_log

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_1"
RESUME = "train recipe.toml --data pairs --out run --accelerator cpu --workers 0 --resume"


@pytest.fixture
def fixture_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "format_1"))


def test_weights_give_the_same_output():
    expected = safetensors.torch.load_file(FIXTURES / "expected_output.safetensors")
    model = derainmodels.load(FIXTURES / "weights.safetensors")
    assert_close(model(expected["input"]), expected["output"], rtol=0, atol=1e-5)


def test_recipe_with_a_base_resolves():
    recipe = recipe_loader.read_recipe(FIXTURES / "recipe.toml")
    assert (recipe.steps, recipe.batch_size, recipe.data.crop) == (4, 2, 32)
    assert (recipe.optimizer.learning_rate, recipe.optimizer.method) == (1e-3, "muon")
    assert recipe.model.cfrn.width == 17


def test_run_resumes_after_its_init_and_the_builtin_recipes_changed(
    fixture_copy, run_derain, monkeypatch
):
    recipes = recipe_loader.read_builtin_recipes()
    recipes["semi-raingan-lite"] = {"loss": {"l1": 1.0}, "seed": 9}
    monkeypatch.setattr(recipe_loader, "read_builtin_recipes", lambda: recipes)
    Path("weights.safetensors").unlink()
    run_derain(*RESUME.split(), "--steps", 3)
    assert torch.load("run/checkpoint.pt")["format_version"] == 2
    run_derain(*RESUME.split())

    actual_rows, expected_rows = read_log(Path("run")), read_log(FIXTURES, "expected_log.csv")
    for actual, expected in zip(actual_rows, expected_rows, strict=True):
        for column in ("step", "mse", "log_mse", "gradient"):
            assert float(actual[column]) == pytest.approx(float(expected[column]), rel=2e-3)
    assert float(actual["psnr_pairs"]) == pytest.approx(float(expected["psnr_pairs"]), abs=0.01)


def test_run_refuses_a_different_image_count(fixture_copy, run_derain):
    for name in ("input", "target"):
        shutil.copy(f"pairs/{name}/0.png", f"pairs/{name}/6.png")
    assert "was trained on 5 pairs, not 6" in run_derain(*RESUME.split(), status=1)


def test_migration_keeps_the_discriminator_that_format_1_chose(fixture_copy):
    derainmodels.save(derainmodels.create("dr-net"), "run/model.safetensors")
    recipe = load_checkpoint(Path("run/checkpoint.pt"), Path("run/model.safetensors")).recipe
    assert (recipe.model.width, recipe.discriminator) == (64, "patch")
