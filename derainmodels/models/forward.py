"""One calling convention for all networks: padding, output selection and error reporting."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from derainmodels.errors import DerainError, summarize_error
from derainmodels.models.resampling import crop_like, pad_to_multiple, resize
from derainmodels.models.spec import ModelSpec

#: Auxiliary outputs by name.
type Maps = dict[str, Tensor]

# The last two cover pixel shuffles by 3, and attention windows of 7.
_SIZE_MULTIPLES = (1, 2, 4, 8, 16, 32, 64, 128, 96, 224)
_PROBE_SIZE = 64


def run_model(
    module: nn.Module, spec: ModelSpec, image: Tensor, *, resize_maps: bool = False
) -> tuple[Tensor, Maps]:
    """Apply `module` to an (N, 3, H, W) image of any size. Differentiable; does not clamp.

    Returns the result and the (N, 1, h, w) maps of `spec.auxiliary_outputs`, each at its own
    resolution or, with `resize_maps`, at the image's.
    """
    padded, maps = pad_to_multiple(image, spec.size_multiple, spec.minimum_size), {}
    try:
        if spec.auxiliary_outputs:
            result, maps = module.forward_with_maps(padded)  # type: ignore[operator]
        else:
            result = module(padded)
    except (DerainError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise DerainError(
            f"{spec.name}: failed on an input of shape {tuple(padded.shape)}: "
            f"{summarize_error(error)}"
        ) from error
    # Multi-stage networks (MPRNet, PReNet) return their final result first.
    if isinstance(result, list | tuple) and result:
        result = result[0]
    if not isinstance(result, Tensor) or not result.is_floating_point():
        found = result.dtype if isinstance(result, Tensor) else type(result).__name__
        raise DerainError(f"{spec.name}: returned {found}, expected a floating-point tensor")
    if result.shape != padded.shape:
        raise DerainError(
            f"{spec.name}: returned shape {tuple(result.shape)}, expected {tuple(padded.shape)}"
        )
    if resize_maps or (maps and padded is not image):
        maps = {name: crop_like(resize(x, padded.shape[2:]), image) for name, x in maps.items()}
    return result if padded is image else crop_like(result, image), maps


def get_model_spec(module: nn.Module, name: str = "") -> ModelSpec:
    """The module's declared `spec`, or else the defaults with measured size constraints."""
    declared = getattr(module, "spec", None)
    name = name or type(module).__name__
    if isinstance(declared, ModelSpec):
        return replace(declared, name=declared.name or name)
    with torch.no_grad(), torch.random.fork_rng(devices=[]), _use_eval_mode(module):
        return _measure_size_constraints(module, ModelSpec(name=name))


def copy_module[M: nn.Module](module: M) -> M:
    """A deep copy."""
    # weight_norm and spectral_norm leave non-leaf tensors as attributes, which deepcopy refuses.
    attributes = (x for layer in module.modules() for x in vars(layer).values())
    memo = {id(x): x.detach() for x in attributes if isinstance(x, Tensor) and not x.is_leaf}
    return copy.deepcopy(module, memo)


def _measure_size_constraints(module: nn.Module, spec: ModelSpec) -> ModelSpec:
    template = next((x for x in module.parameters() if x.is_floating_point()), torch.empty(0))

    def find_error(height: int, width: int) -> DerainError | None:
        try:
            run_model(module, spec, template.new_full((1, 3, height, width), 0.5))
        except DerainError as error:
            return error
        return None

    errors = {}
    for multiple in _SIZE_MULTIPLES:
        # Odd factors, so that success does not depend on a higher power of two.
        side = multiple * (_PROBE_SIZE // multiple | 1)
        if not (error := find_error(side, side + 2 * multiple)):
            sizes = (size for size in (multiple, 8, 16, 32) if size % multiple == 0 and size < side)
            minimum = next((size for size in sizes if not find_error(size, size)), side)
            return replace(spec, size_multiple=multiple, minimum_size=minimum)
        errors[multiple] = error
    raise errors[_PROBE_SIZE]


@contextmanager
def _use_eval_mode(module: nn.Module) -> Iterator[None]:
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode
