import gc
import itertools
import weakref

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data
from torch import nn

from derainmodels import Derainer, DerainError, ModelSpec
from derainmodels.evaluation.api import evaluate_model
from derainmodels.inference.temporal import derain_clip, derain_frames, refinement
from derainmodels.models.temporal_fusion import INPUT_CHANNELS, load_fusion_network, run_in_strips

HEIGHT, WIDTH = 96, 128
COFFEE, ROCKET = data.coffee(), data.rocket()


class StubModel(nn.Module):
    """Applies `function`, and counts the pixels that it is given."""

    spec = ModelSpec(tile_size=None)

    def __init__(self, function=lambda image: image):
        super().__init__()
        self.function = function
        # A function, which the derainer's copy of the module shares.
        counts = self.pixel_counts = []
        self.record = lambda count: counts.append(count)

    def forward(self, image):
        self.record(image[:, 0].numel())
        return self.function(image)


def create_derainer(model=None, is_detected=lambda: True, **options):
    derainer = Derainer(model or StubModel(), **options)
    derainer.select_scales = lambda pixels, cmyk=False: (1.0,) if is_detected() else ()
    return derainer


def create_pan(frame_count, photo=COFFEE, speed=2, height=HEIGHT, width=WIDTH):
    lefts = (100 + speed * index for index in range(frame_count))
    return [photo[30 : 30 + height, left : left + width].copy() for left in lefts]


def add_streaks(frames, seed=0):
    rng, rainy = np.random.default_rng(seed), []
    for frame in frames:
        layer = np.zeros(frame.shape[:2], np.uint8)
        for x, y in rng.integers(-20, frame.shape[1::-1], (layer.size // 300, 2)):
            cv2.line(layer, (x, y), (x + 4, y + 25), int(rng.integers(30, 90)), 1, cv2.LINE_AA)
        rainy.append(cv2.add(frame, cv2.merge([layer] * 3)))
    return rainy


def process(frames, derainer=None, **options):
    return list(derain_frames(frames, derainer or create_derainer(), **options))


def compute_psnrs(frames, references):
    return np.array([cv2.PSNR(*pair) for pair in zip(frames, references, strict=True)])


def compute_brightness_steps(frames):
    return np.diff([frame.mean() for frame in frames])


@pytest.mark.parametrize("lookahead", [0, 1, 2])
def test_neighbors_remove_rain_that_the_model_leaves(lookahead):
    clean = create_pan(8)
    rainy = add_streaks(clean)
    results = process(rainy, lookahead=lookahead)
    assert (compute_psnrs(results, clean) - compute_psnrs(rainy, clean))[3:].min() > 8


@pytest.mark.parametrize("lookahead", [0, 1, 2])
def test_lookahead_is_bounded_and_frames_are_released(lookahead):
    references = []

    def generate_frames():
        for frame in add_streaks(create_pan(12)):
            pixels = torch.from_numpy(frame).permute(2, 0, 1)
            references.append(weakref.ref(pixels))
            yield pixels

    results = derain_clip(create_derainer(), generate_frames(), lookahead=lookahead)
    for index, _ in enumerate(itertools.islice(results, 10)):
        assert len(references) == index + 1 + lookahead
    gc.collect()
    assert sum(reference() is not None for reference in references) <= 5 + lookahead
    assert len(list(results)) == 2


def test_model_runs_on_a_fraction_of_the_pixels():
    model = StubModel()
    frames = create_pan(3, cv2.resize(COFFEE, (1500, 1000)), height=720, width=1280)
    process(add_streaks(frames), create_derainer(model))
    # One whole frame, and a few percent of each other one.
    assert 1 <= sum(model.pixel_counts) / (720 * 1280) < 1 + 2 * 0.07


def test_model_restores_what_neighbors_cannot():
    clean = create_pan(5, speed=0, height=256, width=384)
    for index, frame in enumerate(clean):  # A region that shows something new in every frame.
        frame[80:176, 200:296] = ROCKET[300:396, 100 * index : 100 * index + 96]
    rainy = add_streaks(clean)

    def restore_exactly(image):
        tile = (255 * image[0]).round().byte().permute(1, 2, 0).contiguous().numpy()
        matches = [cv2.minMaxLoc(cv2.matchTemplate(x, tile, cv2.TM_SQDIFF)) for x in rainy]
        index = min(range(5), key=lambda index: matches[index][0])
        left, top = matches[index][2]
        crop = clean[index][top : top + tile.shape[0], left : left + tile.shape[1]]
        return torch.from_numpy(crop).permute(2, 0, 1)[None] / 255

    psnrs = [
        compute_psnrs(process(rainy, create_derainer(model)), clean)[2]
        for model in (StubModel(), StubModel(restore_exactly))
    ]
    assert psnrs[1] > psnrs[0] + 2


def test_cut_isolates_shots():
    shots = [add_streaks(create_pan(4, photo)) for photo in (COFFEE, ROCKET)]
    shots.append(add_streaks(create_pan(3, ROCKET, height=50, width=71)))
    expected = [frame for shot in shots for frame in process(shot)]
    assert all(map(np.array_equal, process(itertools.chain(*shots)), expected))


@pytest.mark.parametrize(("radius", "speed", "level"), [(3, 20, 255), (6, 12, 230), (4, 15, 0)])
def test_small_fast_object_is_kept_without_ghosts(radius, speed, level):
    background = create_pan(5, ROCKET)
    frames, masks = add_streaks(background), np.zeros((5, HEIGHT, WIDTH), np.uint8)
    for index, (frame, mask) in enumerate(zip(frames, masks, strict=True)):
        cv2.circle(mask, (20 + speed * index, 48), radius, 1, -1)
        frame[mask > 0] = level
    result, reference = process(frames)[2], background[2]
    is_object, is_trail = masks[2] > 0, masks.any(0) & (masks[2] == 0)
    tolerance = 0.1 * abs(level - reference[is_object].mean())
    assert result[is_object].mean() == pytest.approx(level, abs=tolerance)
    assert result[is_trail].mean() == pytest.approx(reference[is_trail].mean(), abs=tolerance)


def test_rain_free_shot_is_returned_without_running_the_model():
    model = StubModel(lambda image: image / 2)
    # A detector that misfires after the first frame must not change the decision.
    detections = itertools.chain([False], itertools.repeat(True))
    frames = [torch.from_numpy(x).permute(2, 0, 1) for x in create_pan(60)]
    results = derain_clip(create_derainer(model, detections.__next__), frames)
    assert all(result is frame for result, frame in zip(results, frames, strict=True))
    assert not model.pixel_counts


def test_decision_follows_the_start_and_end_of_rain():
    clean = create_pan(24)
    frames = clean[:7] + add_streaks(clean[7:17]) + clean[17:]
    results = process(frames, create_derainer(is_detected=lambda: False))
    is_changed = [not np.array_equal(*pair) for pair in zip(results, frames, strict=True)]
    assert is_changed == [7 <= index < 17 for index in range(24)]


def test_dehazing_is_applied_and_steady_despite_one_missed_detection():
    gains = itertools.cycle([0.8, 0.7])
    detections = itertools.chain([True, False], itertools.repeat(True))
    derainer = create_derainer(StubModel(lambda image: image * next(gains)), detections.__next__)
    clean = create_pan(5, speed=0)
    rainy = add_streaks(clean[:5]) * 11
    results = process(rainy, derainer)
    assert results[-1].mean() == pytest.approx(0.8 * clean[0].mean(), abs=2.5)
    # The rain repeats every five frames, so only the dehazing differs between these.
    assert np.abs(compute_brightness_steps(results[2:-2:5])).max() < 5 * 0.05


def test_static_rain_gets_the_models_result_without_its_flicker():
    offsets = itertools.cycle([0, 3 / 255])

    def apply_opening(image):
        eroded = -nn.functional.max_pool2d(-image, (1, 5), 1, (0, 2))
        return nn.functional.max_pool2d(eroded, (1, 5), 1, (0, 2))

    frames = create_pan(8, add_streaks([ROCKET])[0], speed=1)
    model = StubModel(lambda image: apply_opening(image) + next(offsets))
    results = process(frames, create_derainer(model))
    expected = [Derainer(StubModel(apply_opening))(frame) for frame in frames]
    assert compute_psnrs(results, expected).min() > 42
    steps = compute_brightness_steps(results) - compute_brightness_steps(expected)
    assert np.abs(steps).mean() < 0.05


FRAME_KINDS = {
    "grey": (lambda x: x[..., 0], lambda x: x[..., None]),
    "uint16": (lambda x: x * np.uint16(257), lambda x: x / 257),
    "float64": (lambda x: x / 255, lambda x: x * 255),
    "tensor": (
        lambda x: torch.from_numpy(x).permute(2, 0, 1).half() / 255,
        lambda x: x.permute(1, 2, 0).float().numpy() * 255,
    ),
    "pil with alpha": (lambda x: Image.fromarray(x).convert("RGBA"), np.asarray),
}


@pytest.mark.parametrize("kind", FRAME_KINDS)
def test_frames_keep_their_kind(kind):
    encode, decode = FRAME_KINDS[kind]
    rainy = [x[..., [0, 0, 0]] for x in add_streaks(create_pan(3, height=41, width=67))]
    result, source = process(map(encode, rainy))[1], encode(rainy[1])
    assert type(result) is type(source)
    assert getattr(result, "dtype", None) == getattr(source, "dtype", None)
    assert decode(result).shape == decode(source).shape
    assert np.abs(decode(result)[..., 0] - process(rainy)[1][..., 0].astype(int)).max() < 2.5
    assert (decode(result)[..., 3:] == 255).all()


def test_options_and_reused_buffer():
    rainy = add_streaks(create_pan(4))
    expected, buffer = np.array(process(rainy), float), np.empty_like(rainy[0])
    reused = (np.copyto(buffer, frame[..., ::-1]) or buffer for frame in rainy)
    results = list(derain_frames(reused, StubModel(), channel_order="bgr", strength=0.5))
    assert np.abs(np.array(results)[..., ::-1] - (expected + rainy) / 2).mean() < 0.2
    with pytest.raises(DerainError, match="lookahead must be from 0 to 2, not 3"):
        derain_frames(rainy, StubModel(), lookahead=3)


@pytest.mark.parametrize(("frame_count", "size"), [(0, 8), (1, 8), (3, 1), (6, 33)])
def test_short_and_tiny_clips(frame_count, size):
    frames = create_pan(frame_count, height=size, width=5 * size)
    assert [x.shape for x in process(frames)] == [x.shape for x in frames]


def test_eval_treats_numbered_frames_as_a_clip(tmp_path):
    clean = create_pan(11)
    rainy = add_streaks(clean)
    for role, frames in {"input": rainy, "target": clean}.items():
        (tmp_path / role).mkdir()
        for index, frame in enumerate(frames):
            Image.fromarray(frame).save(tmp_path / role / f"{index}.png")
    scores = evaluate_model(tmp_path, StubModel(), clip=True, rgb=True)
    assert scores["psnr"] == pytest.approx(compute_psnrs(process(rainy), clean).mean())
    assert "temporal" in scores["protocol"]


def test_strips_match_the_whole_frame():
    network, planes = load_fusion_network(), torch.randint(90, 130, (1, INPUT_CHANNELS, 250, 16))
    torch.testing.assert_close(run_in_strips(network, planes), network(planes), atol=1e-2, rtol=0)


def test_model_that_leaves_rain_does_not_put_it_back():
    change, variance = torch.zeros(6, 40, 40), np.full((20, 20), 10, np.float32)
    change[:4, :, ::10] = -30
    model_change = torch.zeros_like(change)
    assert refinement.measure_miss_rate(change, change, variance) == 0
    miss_rate = refinement.measure_miss_rate(change, model_change, variance)
    refinement.blend_model_change(change, model_change, variance, miss_rate)
    assert change[:4, :, ::10].max() < -29.5
