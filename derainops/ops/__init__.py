"""One package per op: its reference, its registration with torch and its GPU kernels."""
