"""Counts the detections on clean photos that rain loses and deraining recovers.

    python benchmarks/detection.py CLEAN RAINY DERAINED

The directories hold the same names. It needs `transformers`, `timm` and `torchvision`, best in an
environment of their own, and nothing of derainops. The reference boxes are model-labelled: they
are the detector's own, on the clean photos.
"""

import sys
from pathlib import Path

import torch
from torchvision.ops import box_iou
from transformers import pipeline

MIN_CONFIDENCE, MIN_IOU = 0.9, 0.5


def match_boxes(reference, detections):
    """The indices in `reference` that a box of `detections` matches, each box being used once."""
    matched = set()
    for box in detections:
        corners = torch.tensor([[*x["box"].values()] for x in (box, *reference)], dtype=torch.float)
        ious = box_iou(corners[:1], corners[1:])[0].tolist()
        candidates = [
            (x, i)
            for i, x in enumerate(ious)
            if i not in matched and reference[i]["label"] == box["label"]
        ]
        if candidates and max(candidates)[0] >= MIN_IOU:
            matched.add(max(candidates)[1])
    return matched


def main(clean, rainy, derained):
    detect = pipeline("object-detection", "facebook/detr-resnet-50")
    totals = dict.fromkeys(["clean", "rainy", "derained", "recovered", "newly lost"], 0)
    for path in sorted(Path(clean).iterdir()):
        reference, *others = (
            detect(str(Path(x, path.name)), threshold=MIN_CONFIDENCE)
            for x in (clean, rainy, derained)
        )
        in_rainy, in_derained = (match_boxes(reference, detections) for detections in others)
        for name, boxes in zip(
            totals,
            (reference, in_rainy, in_derained, in_derained - in_rainy, in_rainy - in_derained),
            strict=True,
        ):
            totals[name] += len(boxes)
    print(", ".join(f"{name}: {count}" for name, count in totals.items()))


if __name__ == "__main__":
    main(*sys.argv[1:])
