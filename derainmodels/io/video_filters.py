"""Makes a clip's frames uniform, because an encoder takes one size and one field order."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby

import av

from derainmodels.io.files import Warn
from derainmodels.io.video_frame import Frame


def conform_frames(
    frames: Iterable[Frame], first: Frame, keep_interlacing: bool, warn: Warn
) -> Iterator[Frame]:
    """Letterbox frames to the size of `first`, and deinterlace them unless `keep_interlacing`."""
    width, height = first.picture.width, first.picture.height
    for (size, _, is_interlaced), group in groupby(frames, _get_layout):
        filters = []
        if is_interlaced and not keep_interlacing:
            warn("deinterlaced, because the output is progressive")
            filters += [("bwdif", "mode=send_frame")]
        if size != (width, height):
            warn(f"frames of {size[0]}×{size[1]} were fitted into {width}×{height}, unstretched")
            filters += [
                ("scale", f"{width}:{height}:force_original_aspect_ratio=decrease"),
                ("pad", f"{width}:{height}:-1:-1"),
            ]
        for frame in _apply_filters(group, filters) if filters else group:
            frame.separates_fields, frame.quarter_turns = keep_interlacing, first.quarter_turns
            yield frame


def _get_layout(frame: Frame) -> tuple[tuple[int, int], str, bool]:
    picture = frame.picture
    return (picture.width, picture.height), picture.format.name, picture.interlaced_frame


def _apply_filters(frames: Iterator[Frame], filters: list[tuple[str, str]]) -> Iterator[Frame]:
    """Run FFmpeg filters that return one picture for each, possibly with a delay."""
    first, graph = next(frames), av.filter.Graph()
    picture = first.picture
    source = graph.add(
        "buffer",
        video_size=f"{picture.width}x{picture.height}",
        pix_fmt=picture.format.name,
        time_base="1/1000",
        colorspace=str(picture.colorspace),
        range=str(picture.color_range),
    )
    nodes = [graph.add(name, arguments) for name, arguments in filters]
    graph.link_nodes(source, *nodes, graph.add("buffersink")).configure()
    pending: deque[Frame] = deque()
    for frame in chain([first], frames, [None]):
        if frame:
            pending.append(frame)
        graph.vpush(frame and frame.picture)
        while pending:
            try:
                picture = graph.vpull()
            except BlockingIOError:
                break
            yield replace(pending.popleft(), picture=picture)
