"""Convolution with a fused bias, ReLU and residual."""
