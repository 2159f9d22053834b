"""Encodes HDR AVIF through FFmpeg, because libvips writes no color code points."""

from pathlib import Path
from tempfile import TemporaryDirectory

import av
from numpy.typing import NDArray

from derainmodels.io.video_codecs import CODECS
from derainmodels.io.video_frame import BT2020_MATRIX, FULL_RANGE, YuvEncoder


def encode_hdr_avif(rgb: NDArray, cicp: tuple[int, int]) -> bytes:
    """Encode (H, W, 3) samples as a 10-bit still image with these code points."""
    picture = YuvEncoder("yuv420p10le", BT2020_MATRIX, FULL_RANGE).convert_rgb(rgb)
    with TemporaryDirectory() as directory:
        path = Path(directory, "image.avif")
        with av.open(path, "w") as container:
            stream = container.add_stream(
                CODECS["av1"].encoder,
                options={"crf": "8", "preset": "8"},
                width=picture.width,
                height=picture.height,
                pix_fmt=picture.format.name,
                colorspace=picture.colorspace,
                color_range=picture.color_range,
                color_primaries=cicp[0],
                color_trc=cicp[1],
            )
            container.mux([*stream.encode(picture), *stream.encode(None)])
        return path.read_bytes()
