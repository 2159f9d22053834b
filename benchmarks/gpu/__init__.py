"""The GPU table: `python -m benchmarks.gpu` writes docs/results/gpu.md."""
