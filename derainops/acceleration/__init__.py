"""`accelerate_model`, which moves another project's network onto the fused kernels."""
