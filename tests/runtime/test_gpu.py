"""On a GPU, inference gives what it gives on a CPU, eagerly and from CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from derainmodels import Derainer
from derainmodels.io.pixel_formats import from_unit_range, to_unit_range
from derainmodels.models.resampling import shuffle_pixels
from derainmodels.models.serialization import get_bundled_weights
from derainmodels.runtime.cuda_graphs import EAGER_CALL_COUNT, MAX_GRAPH_COUNT
from tests.samples import EvenSizeNetwork, add_test_rain, load_photo

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("error:CUDA graph capture failed"),
]
CAPTURE_CALL_COUNT = EAGER_CALL_COUNT + 1


def create_frames(count, height=120, width=164, dtype=torch.uint8):
    photos = (load_photo(height, width, index) for index in range(count))
    return [from_unit_range(add_test_rain(x, seed), dtype) for seed, x in enumerate(photos)]


def get_error_in_levels(actual, expected):
    return 255 * (to_unit_range(actual.cpu()) - to_unit_range(expected.cpu())).abs().max().item()


@pytest.mark.parametrize(("precision", "levels"), [("float32", 0.1), (None, 0.5), ("bfloat16", 8)])
@pytest.mark.parametrize("name", get_bundled_weights())
def test_bundled_models_match_the_cpu(name, precision, levels):
    image = add_test_rain(load_photo(201, 333))
    derainer = Derainer(name, precision=precision, scale=1)
    assert (derainer.device.type, derainer.precision) == ("cuda", precision or "float16")
    expected = Derainer(name, device="cpu", scale=1).process_pixels(image)
    for _ in range(CAPTURE_CALL_COUNT + 1):
        result = derainer.process_pixels(image)
        assert get_error_in_levels(result.pixels, expected.pixels) < levels
        for key, values in expected.maps.items():
            assert get_error_in_levels(result.maps[key], values) < 10 * levels
    assert len(derainer.executor.graph_cache.graphs) == 1


@pytest.mark.parametrize("scale", [1, 2.5, (4, 2, 1)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "channel_count"),
    [(torch.uint8, 3), (torch.uint8, 1), (torch.uint16, 4), (torch.float32, 3)],
    ids=str,
)
def test_graphs_replay_on_new_pixels(dtype, channel_count, scale):
    frames = [torch.cat([x, x])[:channel_count] for x in create_frames(5, dtype=dtype)]
    on_cpu, on_gpu = (Derainer(device=x, scale=scale, strength=0.8) for x in ("cpu", "cuda"))
    # All results first: a later replay must not overwrite an earlier result.
    results = [on_gpu.process_pixels(frame).pixels for frame in frames]
    assert len(on_gpu.executor.graph_cache.graphs) == 1
    for frame, result in zip(frames, results, strict=True):
        assert result.is_cpu and result.dtype == dtype
        errors = (to_unit_range(result) - to_unit_range(on_cpu.process_pixels(frame).pixels)).abs()
        # The CPU reduces uint8 pixels in integer arithmetic, which perturbs the network's input.
        assert errors.mean() < 0.5 / 255


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_streamed_batches_keep_their_order(device):
    frames = [x.to(device) for x in create_frames(7)]
    derainer = Derainer(scale=1)
    expected = [derainer.process_pixels(frame).pixels for frame in frames]
    results = list(derainer.process_frames(frames * 13))
    assert len(results) == 7 * 13
    for index, result in enumerate(results):
        assert result.pixels.device.type == device
        assert get_error_in_levels(result.pixels, expected[index % 7]) < 1.01


@pytest.mark.parametrize("name", get_bundled_weights())
def test_tiles_match_the_whole_image(name):
    image = add_test_rain(load_photo(300, 590))
    whole, tiled = Derainer(name, scale=1), Derainer(name, scale=1)
    tiled.runner.tile_size = 128
    expected = whole.process_pixels(image).pixels
    for _ in range(CAPTURE_CALL_COUNT + 1):
        assert get_error_in_levels(tiled.process_pixels(image).pixels, expected) < 0.5


def test_threads_share_one_derainer():
    frames, derainer = create_frames(4), Derainer(scale=1)
    expected = [derainer.process_pixels(frame).pixels for frame in frames]

    def process_on_own_stream(frame):
        with torch.cuda.stream(torch.cuda.Stream()):
            return derainer.process_pixels(frame).pixels

    with ThreadPoolExecutor(4) as pool:
        for index, result in enumerate(pool.map(process_on_own_stream, frames * 8)):
            assert get_error_in_levels(result, expected[index % 4]) < 1.01


def test_the_graph_cache_is_bounded():
    derainer = Derainer(EvenSizeNetwork(), device="cuda")
    for width in range(32, 32 + MAX_GRAPH_COUNT + 2):
        for _ in range(CAPTURE_CALL_COUNT):
            derainer.process_pixels(torch.rand(3, 32, width))
    assert len(derainer.executor.graph_cache.graphs) == MAX_GRAPH_COUNT


@pytest.mark.parametrize(("precision", "levels"), [(None, 0.1), ("float16", 0.5)])
def test_a_custom_network_is_captured(precision, levels):
    network, image = EvenSizeNetwork(), load_photo(51, 77)
    expected = Derainer(network).process_pixels(image).pixels
    derainer = Derainer(network, device="cuda", precision=precision)
    for _ in range(CAPTURE_CALL_COUNT + 1):
        assert get_error_in_levels(derainer.process_pixels(image).pixels, expected) < levels
    assert len(derainer.executor.graph_cache.graphs) == 1


def test_a_synchronising_network_falls_back_with_one_warning():
    class Synchronising(nn.Module):
        def forward(self, image):
            return image * image.mean().item()

    derainer = Derainer(Synchronising(), device="cuda")
    with pytest.warns(RuntimeWarning, match="capture failed") as caught:
        for value in (0.2, 0.4, 0.5, 0.6, 0.8):
            result = derainer.process_pixels(torch.full((3, 16, 16), value)).pixels
            torch.testing.assert_close(result, torch.full((3, 16, 16), value**2))
    assert sum("capture failed" in str(warning.message) for warning in caught) == 1
    assert torch.rand(2, device="cuda").isfinite().all()


def test_shuffle_pixels_matches_torch():
    x = torch.rand(2, 12, 5, 7, device="cuda").contiguous(memory_format=torch.channels_last)
    assert torch.equal(shuffle_pixels(x), nn.functional.pixel_shuffle(x, 2))
    assert shuffle_pixels(x).is_contiguous(memory_format=torch.channels_last)
