"""The fused output stage of a sub-pixel convolution."""
