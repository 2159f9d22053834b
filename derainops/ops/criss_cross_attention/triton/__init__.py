"""Criss-cross attention in Triton: blocked attention along the columns, and then the rows."""

from derainops.ops.criss_cross_attention.triton.backward_pass import backward
from derainops.ops.criss_cross_attention.triton.forward_pass import forward

__all__ = ["backward", "forward"]
