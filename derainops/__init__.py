"""Fused operators for rain removal, as functions and as drop-in layers."""

import importlib

from derainops import reference
from derainops.acceleration.api import accelerate_model
from derainops.backends.dispatch import backend, backend_status
from derainops.import_hooks import call_after_import
from derainops.layers.channel_fusion import ChannelAttention, ChannelFusion
from derainops.layers.conv2d import Conv2d
from derainops.layers.criss_cross_attention import CrissCrossAttention, DepthGuidedCrissCross
from derainops.layers.irnn import IRNN
from derainops.layers.position_attention import PositionAttention
from derainops.ops.channel_fusion.op import channel_fusion
from derainops.ops.conv2d.op import conv2d
from derainops.ops.criss_cross_attention.op import criss_cross_attention
from derainops.ops.irnn.op import irnn

__version__ = "0.1.0"

# Importing the FLOP counter here would also import Triton, and slow every start-up.
call_after_import(
    "torch.utils.flop_counter", lambda: importlib.import_module("derainops.flop_formulas")
)

__all__ = [
    "IRNN",
    "ChannelAttention",
    "ChannelFusion",
    "Conv2d",
    "CrissCrossAttention",
    "DepthGuidedCrissCross",
    "PositionAttention",
    "accelerate_model",
    "backend",
    "backend_status",
    "channel_fusion",
    "conv2d",
    "criss_cross_attention",
    "irnn",
    "reference",
]
