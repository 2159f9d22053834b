"""An ONNX file as a module, run by ONNX Runtime."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import msgspec
import torch
from torch import Tensor, nn

from derainmodels.errors import DerainError, require_extra, summarize_error
from derainmodels.models.resampling import crop_like, pad_to_size
from derainmodels.models.spec import ModelSpec

#: The metadata entry in which `export_onnx` stores the `ModelSpec`.
SPEC_METADATA_KEY = "derainmodels.spec"


class OnnxModel(nn.Module):
    """Maps (N, 3, H, W) to the graph's first output, on the CPU."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        with require_extra("onnx"):
            import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # Errors are raised; do not print them as well.
        try:
            self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            stored_spec = self.session.get_modelmeta().custom_metadata_map.get(SPEC_METADATA_KEY)
            self.spec = msgspec.json.decode(stored_spec, type=ModelSpec) if stored_spec else None
        except Exception as error:
            raise DerainError(
                f"{path}: not a valid ONNX model: {summarize_error(error)}"
            ) from error
        inputs = self.session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4:
            shapes = [x.shape for x in inputs]
            raise DerainError(f"{path}: has inputs of shapes {shapes}, expected one (N, 3, H, W)")
        self.input_name = inputs[0].name
        self.input_dtype = torch.float16 if inputs[0].type == "tensor(float16)" else torch.float32
        height, width = inputs[0].shape[2:]
        is_fixed = isinstance(height, int) and isinstance(width, int)
        #: The only input size that the graph accepts, or None if its shapes are dynamic.
        self.input_size = (height, width) if is_fixed else None
        if is_fixed:
            self.spec = replace(
                self.spec or ModelSpec(),
                input_size=self.input_size,
                size_multiple=1,
                minimum_size=1,
            )

    def forward(self, image: Tensor) -> Tensor:
        padded = pad_to_size(image, self.input_size) if self.input_size else image
        # One sample at a time, since many graphs fix the batch size at 1.
        samples = padded.detach().to("cpu", self.input_dtype).contiguous().split(1)
        outputs = [self.session.run(None, {self.input_name: x.numpy()})[0] for x in samples]
        result = torch.cat([torch.from_numpy(x) for x in outputs]).to(image)
        return crop_like(result, image) if result.shape == padded.shape else result

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # The session is immutable and cannot be copied.
