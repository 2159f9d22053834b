"""Networks defined outside this package: users' classes, and spandrel's architectures."""

import importlib
import importlib.util
import re
import sys
import zlib
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from derainmodels.errors import DerainError, require_extra, summarize_error
from derainmodels.models.serialization import check_finite, read_state_dict
from derainmodels.models.spec import ModelSpec

_CLASS_REFERENCE = re.compile(r"(.+\.py|\w+(\.\w+)*):\w+")


def is_class_reference(reference: str) -> bool:
    """Whether `reference` has the form `file.py:Class` or `package.module:Class`."""
    return bool(_CLASS_REFERENCE.fullmatch(reference)) and not Path(reference).is_file()


def create_from_class(reference: str) -> nn.Module:
    """Import the class or factory function that `reference` names, and call it."""
    source, _, class_name = reference.rpartition(":")
    try:
        module = getattr(_import_source(source), class_name)()
    except (Exception, SystemExit) as error:
        raise DerainError(f"{reference}: {summarize_error(error)}") from error
    if not isinstance(module, nn.Module):
        raise DerainError(f"{reference}: returned {type(module).__name__}, expected an nn.Module")
    return module


def _import_source(source: str) -> ModuleType:
    is_file, path = source.endswith(".py"), Path(source).expanduser().resolve()
    # As under `python file.py` and `python -m`, sibling modules are importable.
    if (directory := str(path.parent if is_file else Path.cwd())) not in sys.path:
        sys.path.append(directory)
    if not is_file:
        return importlib.import_module(source)
    # A unique name, since the file's own may be that of an imported module.
    name = f"{path.stem}_{zlib.crc32(bytes(path)):08x}"
    import_spec = importlib.util.spec_from_file_location(name, path)
    assert import_spec is not None and import_spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(import_spec)
    import_spec.loader.exec_module(module)
    return module


class SpandrelModel(nn.Module):
    """A spandrel `ImageModelDescriptor` as a module. One-channel networks run on each channel."""

    def __init__(self, descriptor: Any) -> None:
        super().__init__()
        self.descriptor, self.model = descriptor, descriptor.model
        requirements = descriptor.size_requirements
        self.spec = ModelSpec(
            size_multiple=requirements.multiple_of, minimum_size=max(requirements.minimum, 1)
        )

    def forward(self, image: Tensor) -> Tensor:
        # Calling the descriptor would disable autograd and leave training mode.
        network = (
            partial(self.descriptor._call_fn, self.model) if self.training else self.descriptor
        )
        if self.descriptor.input_channels == 1:
            return network(image.flatten(0, 1)[:, None]).reshape(image.shape)
        return network(image)


def load_with_spandrel(path: Path) -> SpandrelModel:
    """The published architecture that the checkpoint's keys identify."""
    state = read_state_dict(path)
    check_finite(state, path)
    # spandrel_extra_arches 0.2 decorates a function with torch.jit.script, which torch has removed.
    replace_script = mock.patch.object(torch.jit, "script", lambda function: function, create=True)
    with require_extra("spandrel"), replace_script:
        import spandrel
        import spandrel_extra_arches

    spandrel_extra_arches.install(ignore_duplicates=True)  # Restormer and MPRNet are among these.
    try:
        descriptor = spandrel.ModelLoader().load_from_state_dict(state)
    except spandrel.UnsupportedModelError as error:
        raise DerainError(
            f"{path}: spandrel does not recognise the architecture; "
            "give file.py:Class as the model and this file as its weights"
        ) from error
    except Exception as error:
        raise DerainError(f"{path}: spandrel cannot load it: {summarize_error(error)}") from error
    channels = descriptor.input_channels, descriptor.output_channels
    is_image_model = isinstance(descriptor, spandrel.ImageModelDescriptor)
    if not is_image_model or descriptor.scale != 1 or channels not in ((1, 1), (3, 3)):
        raise DerainError(
            f"{path}: is a {descriptor.purpose} model with scale {descriptor.scale} and channels "
            f"{channels}; expected one that maps an image to an image of the same shape"
        )
    return SpandrelModel(descriptor)
