"""`derain` and `Derainer` return the kind of object that they are given."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from derainmodels import Derainer, DerainError, derain
from derainmodels.io.images import write_image
from tests.samples import EvenSizeNetwork, add_test_rain, load_photo


@pytest.fixture
def network():
    return EvenSizeNetwork()


def create_array(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def assert_within_one_level(actual, expected):
    assert actual.shape == expected.shape
    assert np.abs(actual.astype(int) - expected).max() <= 1


def test_any_module_gives_its_own_result_and_is_left_unchanged(network):
    image = torch.rand(2, 3, 20, 26)
    result = derain(image, model=network)
    assert network.training and network.norm.num_batches_tracked == 0
    assert all(parameter.requires_grad for parameter in network.parameters())
    torch.testing.assert_close(result, network.eval()(image).clamp(0, 1))


@pytest.mark.parametrize("shape", [(9, 11), (9, 11, 1), (9, 11, 4), (20, 9, 11, 3), (0, 9, 11, 3)])
@pytest.mark.parametrize("dtype", ["u1", "u2", ">u2", "f2", "f4", "f8"])
def test_arrays_keep_their_shape_and_type(shape, dtype, network):
    source = (create_array(*shape) / (255 if "f" in dtype else 1)).astype(dtype)
    original = source.copy()
    result = derain(source, model=network)
    assert (result.shape, result.dtype.name) == (shape, source.dtype.name)
    assert result.flags.c_contiguous and np.array_equal(source, original)
    assert not source.size or not np.array_equal(result, source)


def test_batches_and_lists_match_single_images(network):
    derainer, batch = Derainer(network), create_array(20, 13, 17, 3)
    expected = np.stack([derainer(image) for image in batch])
    assert_within_one_level(derainer(batch), expected)
    mixed = derainer([batch[0], batch[1, :5], Image.fromarray(batch[2]), batch[3]])
    assert [type(x) for x in mixed] == [np.ndarray, np.ndarray, Image.Image, np.ndarray]
    assert mixed[1].shape == (5, 17, 3)
    for index in (0, 2, 3):
        assert_within_one_level(np.array(mixed[index]), expected[index])
    assert derainer([]) == []


def test_frames_are_batched_and_read_lazily(network):
    batch_sizes, frames = [], iter(torch.rand(40, 3, 8, 8))
    derainer = Derainer(network)
    derainer.runner.module.register_forward_pre_hook(lambda _, x: batch_sizes.append(len(x[0])))
    results = derainer.process_frames(frames)
    next(results)
    assert batch_sizes == [16]
    assert len(list(frames)) == 24


def test_read_only_and_reversed_arrays(network):
    source = create_array(9, 11, 3)[::-1, :, ::-1]
    source.flags.writeable = False
    assert np.array_equal(derain(source, model=network), derain(source.copy(), model=network))
    assert derain(source[:1].copy()[::-1], model=network).shape == (1, 11, 3)


def test_bgr_arrays_match_rgb_arrays(network):
    rgba, order = create_array(9, 11, 4), [2, 1, 0, 3]
    result = derain(rgba[..., order], model=network, channel_order="bgr")
    assert np.array_equal(result[..., order], derain(rgba, model=network))


@pytest.mark.parametrize(
    ("mode", "expected_mode"),
    [*((x, x) for x in ("L", "LA", "RGB", "RGBA", "CMYK", "I;16")), ("P", "RGB"), ("1", "RGB")],
)
def test_pil_images_keep_their_mode(mode, expected_mode, network):
    source = Image.fromarray(create_array(9, 11)).convert(mode)
    source.info["icc_profile"] = b"profile"
    result = derain(source, model=network)
    assert (result.mode, result.size) == (expected_mode, source.size)
    assert result.info["icc_profile"] == b"profile"
    assert result.tobytes() != source.convert(expected_mode).tobytes()
    unchanged = derain(source, model=network, strength=0)
    assert unchanged.tobytes() == source.convert(expected_mode).tobytes()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_pil_images_are_processed_upright(orientation, network, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(create_array(10, 14, 3)).save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as source:
        result = derain(source, model=network)
        expected = derain(np.array(ImageOps.exif_transpose(source)), model=network)
    assert result.size == (14, 10)
    assert np.array_equal(ImageOps.exif_transpose(result), expected)


def test_a_list_of_paths_gives_a_list_of_paths(network, tmp_path):
    for name in "ab":
        write_image(tmp_path / f"{name}.png", add_test_rain(load_photo()))
    outputs = Derainer(network)([tmp_path / "a.png", str(tmp_path / "b.png")])
    assert outputs == sorted(tmp_path.glob("*-derained.png")) and len(outputs) == 2


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (np.zeros((3, 9, 11), np.uint8), {}, "C <= 4"),
        (np.zeros((0, 11, 3), np.uint8), {}, "at least one pixel"),
        (np.zeros((9, 11, 3), np.int64), {}, "uint8, uint16 or floating point"),
        (np.full((9, 11, 3), 255.0), {}, r"\[0, 1\]"),
        (torch.full((3, 9, 11), torch.nan), {}, r"\[0, 1\]"),
        (torch.zeros(9, 11, 3), {}, "1 to 4 channels"),
        (torch.zeros(3, 9, 11), {"output": "a.png"}, "one path"),
        (torch.zeros(3, 9, 11), {"precision": "int8"}, "precision must be"),
        (torch.zeros(3, 9, 11), {"channel_order": "grb"}, "channel_order must be"),
    ],
)
def test_invalid_arguments_are_named(source, options, cause, network):
    with pytest.raises(DerainError, match=cause):
        derain(source, model=network, **options)
