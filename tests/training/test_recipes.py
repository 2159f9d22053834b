"""Reading recipes, and how they combine with initial weights."""

import re
import tomllib
from pathlib import Path

import msgspec
import pytest
import torch

import derainmodels
from derainmodels import DerainError
from derainmodels.models.discriminators import ImageDiscriminator
from derainmodels.models.dr_net import DRNetConfig
from derainmodels.models.semi_raingan.generator import SemiRainGANConfig
from derainmodels.training.objective import Objective
from derainmodels.training.recipe import LossWeights, Recipe
from derainmodels.training.recipe_loader import (
    ADJUSTABLE_KEYS,
    flatten_table,
    parse_request,
    read_builtin_recipes,
    read_recipe,
)
from derainmodels.training.run_setup import set_up_new_run
from derainmodels.training.source_images import DataSources
from tests.training.helpers import create_objective

REFERENCE = Path(__file__).parents[2] / "docs" / "recipes.md"


def set_up_run(recipe_name, *overrides):
    return set_up_new_run(parse_request(recipe_name, overrides), None, None, DataSources())


@pytest.fixture
def init_path(tmp_path):
    path = tmp_path / "init.safetensors"
    derainmodels.save(create_objective("semi-raingan-lite")[1].generator, path)
    return path


def test_reference_lists_every_key_with_its_default():
    expected = {}
    for config in (SemiRainGANConfig(), DRNetConfig()):
        recipe = Recipe(model=config, loss=LossWeights(l1=1))
        expected |= flatten_table(msgspec.json.decode(msgspec.json.encode(recipe)))
    expected |= {"loss.l1": 0, "base": "semi-raingan-lite", "model.type": None}
    rows = re.findall(r"^\| `([\w.]+)`( †)? \| (?:`(.*?)`|none) \| \S", REFERENCE.read_text(), re.M)
    defaults = {key: tomllib.loads(f"x = {text}")["x"] if text else None for key, _, text in rows}
    assert defaults == expected
    assert {key for key, mark, _ in rows if mark} == set(ADJUSTABLE_KEYS)


def test_reference_names_every_builtin_recipe():
    text = REFERENCE.read_text()
    assert [name for name in read_builtin_recipes() if f"`{name}`" not in text] == []


def test_ablation_recipes_all_differ():
    for names in ([f"m{n}" for n in range(1, 9)], [f"l{n}" for n in range(1, 6)]):
        assert len({read_recipe(name) for name in names}) == len(names)


def test_recipe_with_bom_and_crlf(tmp_path):
    text = 'base = "dr-net"  # é\nbatch = 3\n[loss]\nmse = 2\n'
    (tmp_path / "r.toml").write_text(text, "utf-8-sig", newline="\r\n")
    assert read_recipe(tmp_path / "r.toml") == read_recipe("dr-net", {"batch": 3, "loss.mse": 2})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("loss.cycel=1", "unknown field `cycel`"),
        ("model.cfrn.width=0", "model.cfrn.width"),
        ("data.crop=8", "data.crop is 8, expected at least 16"),
        ("data.taught=0.1", "needs `teacher` or `init`"),
        ("format_version=2", "format_version"),
        ("optimizer.rate=inf", "optimizer.rate"),
        ("loss.l1=nan", "loss.l1"),
        ("batch", "KEY=VALUE"),
    ],
)
def test_invalid_key_or_value_is_named(override, message):
    with pytest.raises(DerainError, match=message):
        read_recipe("semi-raingan", [override])


def test_paths_are_relative_to_the_file_that_holds_them(init_path, tmp_path):
    (tmp_path / "base.toml").write_text('init = "init.safetensors"\nteacher = "dr-net"')
    (tmp_path / "nested").mkdir()
    (tmp_path / "nested" / "recipe.toml").write_text('base = "../base.toml"\nvgg = "vgg.bin"')
    recipe = read_recipe(tmp_path / "nested" / "recipe.toml")
    assert Path(recipe.init).samefile(init_path)
    assert (recipe.teacher, recipe.vgg) == ("dr-net", str(tmp_path / "nested" / "vgg.bin"))


@pytest.mark.parametrize(
    ("recipe_name", "overrides"), [("fine-tune", ["model.cfrn.depth_fusion=none"]), ("m5", [])]
)
def test_model_keys_apply_to_init(recipe_name, overrides, init_path):
    generator = set_up_run(recipe_name, f"init={init_path}", *overrides).generator
    assert generator.gdpn is None
    assert torch.equal(generator.cfrn.stem.weight, derainmodels.load(init_path).cfrn.stem.weight)


def test_model_keys_that_init_cannot_fill_are_refused(init_path):
    with pytest.raises(DerainError, match=r"need cfrn\.widen\.weight of shape \(32, 8, 4, 4\)"):
        set_up_run("fine-tune", f"init={init_path}", "model.cfrn.width=32")


def test_init_selects_the_discriminator_of_its_architecture():
    checkpoint, generator, spec = set_up_run("fine-tune", "init=dr-net", "loss.adversarial=1")
    objective = Objective(checkpoint.recipe, generator, spec, has_unlabeled=False)
    assert isinstance(objective.discriminator, ImageDiscriminator)
