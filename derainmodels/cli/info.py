"""`derain info`."""

from argparse import ArgumentParser, Namespace

SUMMARY = "show which backends can run, and the bundled models' size and cost"


def add_arguments(parser: ArgumentParser) -> None:
    """The command has no options."""


def run_command(options: Namespace) -> None:
    import torch

    import derainops
    from derainmodels.config import DEFAULT_MODEL
    from derainmodels.models.complexity import FLOP_IMAGE_SIZE, count_flops, count_parameters
    from derainmodels.models.registry import resolve_model
    from derainmodels.models.serialization import get_bundled_weights
    from derainops.backends import cpu

    thread_count = torch.get_num_threads()
    print(f"derainops {derainops.__version__}, torch {torch.__version__}, {thread_count} threads")
    print("Backends:")
    for name, reason in derainops.backend_status().items():
        detail = f" ({cpu.target})" if name == "cpu" else ""
        print(f"  {name:10} {f'cannot run: {reason}' if reason else f'ready{detail}'}")
    print(f"Bundled models (FLOPs at {FLOP_IMAGE_SIZE}×{FLOP_IMAGE_SIZE}; a multiply-add is two):")
    for name, path in get_bundled_weights().items():
        model, spec = resolve_model(name)
        parameter_count, flop_count = count_parameters(model) or 0, count_flops(model, spec) or 0
        print(
            f"  {name:18} {parameter_count / 1e6:5.2f} M parameters  {flop_count / 1e9:6.2f} GFLOPs"
            f"  {path.stat().st_size / 1e6:5.1f} MB{'  (default)' if name == DEFAULT_MODEL else ''}"
        )
