"""A self-contained HTML report: the table, then the worst images with before-and-after sliders."""

import base64
from pathlib import Path

import jinja2
import pyvips
from torch import Tensor

from derainmodels.evaluation import tables
from derainmodels.evaluation.escaping import escape_unprintable
from derainmodels.evaluation.evaluator import Comparison
from derainmodels.io.files import write_atomically

#: The number of images of each dataset that the report shows, and their longest side.
EXAMPLE_COUNT, _MAX_SIDE = 12, 2048


def write_report(comparison: Comparison, path: Path) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"data_url": _encode_data_url, "printable": escape_unprintable}
    html = environment.get_template("report.html.jinja").render(
        comparison=comparison, tables=tables
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(html, "utf-8")


def _encode_data_url(pixels: Tensor) -> str:
    array = pixels.permute(1, 2, 0).contiguous().numpy()
    image = pyvips.Image.new_from_array(array, interpretation="auto")
    encoded = image.thumbnail_image(_MAX_SIDE, size="down").jpegsave_buffer(Q=95)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded).decode()}"
