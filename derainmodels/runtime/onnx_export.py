"""Writes any network as ONNX, and checks the file against PyTorch."""

import importlib.util
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import torch
from torch import Tensor, nn

from derainmodels.errors import DerainError, require_extra, summarize_error
from derainmodels.io.files import write_atomically
from derainmodels.models.architectures import get_config
from derainmodels.models.folding import fold_weights
from derainmodels.models.forward import copy_module, run_model
from derainmodels.models.onnx_model import SPEC_METADATA_KEY, OnnxModel
from derainmodels.models.registry import ModelReference, resolve_model
from derainmodels.models.spec import ModelSpec

with require_extra("onnx"):
    import onnx_ir as ir
    from onnx_ir.passes import common as passes
    from onnxscript.optimizer import fold_constants

    from derainmodels.runtime.fx_export import convert_with_fx
    from derainops.onnx import TRANSLATIONS

TOLERANCE = 1 / 255
_MAX_FIXED_PIXELS = 8192 * 4320
# Large enough that no layer has a side of 1, which the tracer would treat as a constant.
_TRACE_SHAPE = (2, 3, 300, 428)
# Odd sides, and one past the built-in networks' grid caps.
_CHECK_SHAPES = ((1, 3, 37, 53), (1, 3, 70, 531))


class _PaddedModel(nn.Module):
    """The network with its padding and clamp, so that the graph takes any size."""

    def __init__(self, module: nn.Module, spec: ModelSpec) -> None:
        super().__init__()
        self.module, self.spec = module, spec

    def forward(self, image: Tensor) -> Tensor:
        return run_model(self.module, self.spec, image)[0].clamp(0, 1)


def export_onnx(
    model: ModelReference,
    path: str | os.PathLike[str],
    *,
    weights: str | os.PathLike[str] | None = None,
    size: tuple[int, int] | None = None,
) -> float | None:
    """Write a float32 graph from `rainy` to `clean`, both (batch, 3, height, width) in [0, 1].

    The graph is the bare network: it has no scale selection and no tiling. Returns its largest
    difference from PyTorch in ONNX Runtime, or None if that is not installed. Nothing is written
    if the difference exceeds 1/255.

    Args:
        model: as for `Derainer`.
        path: the file to write, or to replace.
        weights: as for `Derainer`.
        size: a fixed (height, width), for a batch of one. By default the shapes are dynamic.
    """
    module, spec = resolve_model(model, weights)
    max_pixels = spec.max_pixels or _MAX_FIXED_PIXELS
    if size is not None and not (min(size) >= 1 and size[0] * size[1] <= max_pixels):
        raise DerainError(f"size must be positive and at most {max_pixels} pixels, not {size}")
    spec = replace(spec, auxiliary_outputs=(), default_scale=1.0)
    reference = _PaddedModel(copy_module(module).cpu().float(), spec).eval().requires_grad_(False)
    graph = ir.load(module.path) if isinstance(module, OnnxModel) else _trace(reference, size)
    if size is not None:
        for value in (graph.graph.inputs[0], graph.graph.outputs[0]):
            value.shape = ir.Shape((1, 3, *size))
    _simplify(graph)
    # The name may be a local path.
    graph.metadata_props[SPEC_METADATA_KEY] = msgspec.json.encode(replace(spec, name="")).decode()
    shapes = [(1, 3, *fixed)] if (fixed := size or spec.input_size) else _CHECK_SHAPES
    with write_atomically(Path(path)) as temporary_path:
        ir.save(graph, temporary_path, format="protobuf")
        if importlib.util.find_spec("onnxruntime") is None:
            return None
        return _check_graph(temporary_path, reference, shapes)


def _trace(reference: _PaddedModel, size: tuple[int, int] | None) -> ir.Model:
    module, spec = reference.module, reference.spec
    try:
        if get_config(module):
            return convert_with_fx(fold_weights(copy_module(module)), size)
        program = torch.onnx.export(
            reference,
            (torch.zeros(_TRACE_SHAPE if size is None else (1, 3, *size)),),
            input_names=["rainy"],
            output_names=["clean"],
            dynamic_shapes=None if size else ({0: "batch", 2: "height", 3: "width"},),
            custom_translation_table=TRANSLATIONS,
            optimize=False,
            verbose=False,
        )
    except Exception as error:
        cause = summarize_error(error.__cause__ or error)
        raise DerainError(f"{spec.name}: cannot be exported: {cause}") from error
    assert program is not None
    return program.model


def _simplify(graph: ir.Model) -> None:
    # The exporter's own optimiser adds pattern rewrites, which take longer than all of these.
    passes.InlinePass()(graph)
    fold_constants(graph, onnx_shape_inference=True)
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
        # Stack traces hold absolute paths of this machine, in subgraphs too.
        passes.ClearMetadataAndDocStringPass(),
    )(graph)


def _check_graph(path: Path, reference: _PaddedModel, shapes: Sequence[tuple[int, ...]]) -> float:
    generator = torch.Generator().manual_seed(0)
    # Bright specks on grey: the networks change them, and the clamp does not hide the result.
    images = [0.3 + 0.5 * torch.rand(shape, generator=generator) ** 8 for shape in shapes]
    expected = [reference(image) for image in images]
    prefix = f"{reference.spec.name}: the exported graph"
    try:
        exported = OnnxModel(path)
        errors = [(exported(x) - y).abs().max() for x, y in zip(images, expected, strict=True)]
    except Exception as error:
        raise DerainError(
            f"{prefix} fails in ONNX Runtime: {summarize_error(error.__cause__ or error)}"
        ) from error
    if not (difference := torch.stack(errors).max().item()) <= TOLERANCE:
        raise DerainError(f"{prefix} differs from PyTorch by {255 * difference:.3g} grey levels")
    return difference
