"""Draws the manual's figures: `python docs/figures.py`."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch

import derainops

IMAGES = Path(__file__).with_name("images")


def draw_dependency_patterns() -> None:
    """The gradient of one result pixel shows which inputs it depends on."""
    weight = torch.full((4, 1), 0.85)

    def sum_scans(x: torch.Tensor) -> torch.Tensor:
        return derainops.irnn(x, weight).sum(1, keepdim=True)

    ops = {
        "irnn": sum_scans,
        "irnn, twice": lambda x: sum_scans(sum_scans(x)),
        "criss_cross_attention": lambda x: derainops.criss_cross_attention(x, x, x),
        "channel_fusion": lambda x: derainops.channel_fusion(
            torch.cat([x, 2 - x], 1), torch.cat([x, x], 1), torch.ones(1), scale=0.01
        ),
    }
    figure, panels = plt.subplots(1, len(ops), figsize=(9, 2.2), layout="constrained")
    for panel, (title, op) in zip(panels, ops.items(), strict=True):
        x = (0.9 + 0.3 * torch.rand(1, 1, 15, 21)).requires_grad_()
        op(x)[0, 0, 6, 12].backward()
        panel.imshow(x.grad[0, 0].abs() ** 0.35, cmap="Blues", vmin=0)
        panel.set(title=title, xticks=[], yticks=[])
    figure.savefig(IMAGES / "patterns.png", dpi=90)


if __name__ == "__main__":
    draw_dependency_patterns()
