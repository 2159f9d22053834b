import pytest
import torch

from derainmodels import DerainError
from derainmodels.data.layouts import find_pairs
from derainmodels.io.images import write_image

CITY = "{0}/train/ulm/ulm_{{}}_{1}.png"
# The rainy and the clean path of scene {}, then files that are neither.
LAYOUTS = {
    "Rain100": ("rainy/rain-00{}.png", "norain-00{}.png"),
    "RainTrain": ("rain-{}.png", "norain-{}.png", "rainstreak-{}.png", "rainregion-{}.png"),
    "Rain200": ("rain/norain-{}.png", "norain/norain-{}.png"),
    "Rain200 x2": ("rain/norain-{}x2.png", "norain/norain-{}.png"),
    "Rain200 X2": ("rain/X2/norain-{}x2.png", "norain/norain-{}.png"),
    "Rain1400": ("rainy_image/{}_14.jpg", "ground_truth/{}.jpg"),
    "SPA test": ("rain/00{}.png", "gt/00{}gt.png"),
    "SPA train": ("real_world/000/000-7/000-7_{}_3.png", "real_world_gt/000/000_{}_3.png"),
    "SPA nested": (
        "real_world/274/274-14/274-14_{0}_3.png/rain_s208_resize-14_{0}_3.png",
        "real_world_gt/274/274_{}_3.png",
    ),
    "Rain13K": ("input/a/{}.JPG", "target/a/{}.png", "input/._{}.png"),
    "NTURain": ("a1_Rain/{}.jpg", "a1_GT/{}.jpg"),
    "rain and norain": ("rain/1_{}.png", "norain/1_{}.png"),
    "LQ and GT": ("LQ/{}.jpg", "GT/{}.png"),
    "rainy and clean": ("rainy/{}.png", "clean/{}.png"),
    "letter case": ("Input/IMG_{}.PNG", "TARGET/img_{}.png"),
    "name suffixes": ("rain/{}_rain.png", "no_rain/{}_clean.png"),
    "name prefixes": ("rain/rain-{}.png", "norain/norain-{}.png"),
    "newline": ("input/a\n{}.png", "target/a\n{}.png"),
    "dots": ("input/a.{}.png", "target/a.{}.png"),
    "splits": ("train/input/{}.png", "train/target/{}.png", "test/input/{}.png"),
    "RainCityscapes": (
        CITY.format(
            "leftImg8bit_rain", "leftImg8bit_rain_alpha_0.01_beta_0.005_dropsize_0.01_pattern_1"
        ),
        CITY.format("leftImg8bit", "leftImg8bit"),
        CITY.format("depth_rain", "depth_rain"),
        "leftImg8bit/train/ulm/unpaired_{}_leftImg8bit.png",
        "leftImg8bit_rain/val/ulm/{}.png",
        "leftImg8bit/val/ulm/{}.png",
        "depth_rain/val/ulm/{}.png",
    ),
}


def write_images(root, *names):
    for name in names:
        write_image(root / name, torch.zeros(3, 4, 4))


def get_paths(pairs, root):
    return [tuple(str(x.path.relative_to(root)) for x in (p.rainy, p.clean)) for p in pairs]


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_are_paired_by_name(name, tmp_path, caplog):
    rainy, clean, *_ = LAYOUTS[name]
    scenes = 1, 2, 10
    write_images(tmp_path, *(pattern.format(x) for pattern in LAYOUTS[name] for x in scenes))
    pairs = find_pairs(tmp_path, "train")
    assert get_paths(pairs, tmp_path) == sorted((rainy.format(x), clean.format(x)) for x in scenes)
    assert all(bool(pair.depth) == (name == "RainCityscapes") for pair in pairs)
    assert "ignoring" not in caplog.text

    write_image(pairs[0].clean.path, torch.zeros(3, 4, 5))
    with pytest.raises(DerainError, match=f"{pairs[0].clean.path.name} is 5×4"):
        pairs[0].check_sizes()
    pairs[0].clean.path.unlink()
    with pytest.raises(DerainError, match=f"{pairs[0].rainy.path.name}: has no clean image"):
        find_pairs(tmp_path, "train")


@pytest.mark.parametrize(
    ("layout", "extra", "message"),
    [
        ("Rain1400", "rainy_image/other.jpg", "other.jpg: has no clean image"),
        ("SPA train", "real_world/000/other.png", "other.png: has no clean image"),
        ("SPA test", "gt/other.png", "other.png: has no rainy image"),
        ("LQ and GT", "GT/1.jpg", "both .*1.jpg and .*1.png match"),
        ("LQ and GT", "input/1.jpg", "cannot choose between"),
    ],
)
def test_unpaired_or_ambiguous_file_raises(layout, extra, message, tmp_path):
    write_images(tmp_path, *(x.format(n) for x in LAYOUTS[layout] for n in (1, 2)), extra)
    with pytest.raises(DerainError, match=message):
        find_pairs(tmp_path, "train")


@pytest.mark.parametrize("layout", ["Rain100", "LQ and GT", "dots"])
def test_image_outside_the_layout_is_reported(layout, tmp_path, caplog):
    # Beside input/ and target/, even a directory with a clean name is no part of the dataset.
    extra = f"{'clean' if layout == 'dots' else 'more'}/rain-2 copy.png"
    write_images(tmp_path, *(x.format(1) for x in LAYOUTS[layout]), extra)
    assert len(find_pairs(tmp_path, "train")) == 1
    assert "rain-2 copy.png" in caplog.text


def test_names_that_differ_only_in_case_stay_distinct(tmp_path):
    write_images(tmp_path, *(f"{x}/{name}.png" for x in ("input", "target") for name in "aA"))
    assert all(
        pair.rainy.path.name == pair.clean.path.name for pair in find_pairs(tmp_path, "test")
    )


@pytest.mark.parametrize(("rainy", "clean"), [("x", "y"), ("x", "x/y"), ("y/x", "y")])
def test_explicit_directories(rainy, clean, tmp_path):
    expected = [(f"{rainy}/{index}_rain.jpg", f"{clean}/{index}.png") for index in range(2)]
    write_images(tmp_path, *sum(expected, ()))
    pairs = find_pairs(tmp_path / rainy, "test", clean_directory=tmp_path / clean)
    assert get_paths(pairs, tmp_path) == expected


@pytest.mark.parametrize(
    ("directory", "side"),
    [("training", "right"), ("test_syn", "right"), ("Rain_Heavy/train2018new", "left")],
)
def test_rainy_side_follows_from_directory_name(directory, side, tmp_path, caplog):
    write_image(tmp_path / directory / "0.png", torch.arange(2.0).expand(3, 1, 2))
    with caplog.at_level("INFO"):
        (pair,) = find_pairs(tmp_path / directory, "train")
    assert pair.rainy.read().mean() == (side == "right")
    assert f"the {side} half" in caplog.text
    with pytest.raises(DerainError, match="rainy side"):
        find_pairs((tmp_path / directory).rename(tmp_path / "renamed"), "train")


def test_purpose_selects_the_split(tmp_path):
    write_images(tmp_path, "training/0.png", "test_syn/1.png")
    assert [find_pairs(tmp_path, x)[0].name for x in ("train", "test")] == ["0.png", "1.png"]


def test_pair_of_an_unsupported_format_is_reported(tmp_path, caplog):
    write_images(tmp_path, "input/0.png", "target/0.png")
    for role in ("input", "target"):
        (tmp_path / role / "1.pbm").write_text("P1 1 1 0")
    assert len(find_pairs(tmp_path, "train")) == 1
    assert "input/1.pbm" in caplog.text
