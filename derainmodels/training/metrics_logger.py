"""Writes log.csv, the sample grids and TensorBoard events of a run."""

import csv
from pathlib import Path
from typing import Any

from torch import Tensor

from derainmodels.errors import require_extra
from derainmodels.io.files import write_atomically
from derainmodels.io.images import write_image


class MetricsLogger:
    """`rows` are those of the checkpoint, so that no step appears twice after a resume."""

    def __init__(self, directory: Path, rows: list[dict[str, Any]], tensorboard: bool) -> None:
        self.rows, self._directory = rows, directory
        self._columns: list[str] = []
        self._writer: Any = None
        if tensorboard:
            with require_extra("tensorboard"):
                from torch.utils.tensorboard import SummaryWriter
            purge_step = rows[-1]["step"] + 1 if rows else None
            self._writer = SummaryWriter(directory / "tensorboard", purge_step=purge_step)
        if rows:
            self._rewrite_csv()

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        row = {"step": step} | {name: f"{value:.6g}" for name, value in metrics.items()}
        self.rows.append(row)
        if row.keys() <= set(self._columns):
            with (self._directory / "log.csv").open("a", newline="") as file:
                csv.DictWriter(file, self._columns).writerow(row)
        else:
            self._rewrite_csv()
        if self._writer is not None:
            for name, value in metrics.items():
                self._writer.add_scalar(name, value, step)

    def log_image(self, step: int, image: Tensor) -> None:
        write_image(self._directory / "samples" / f"{step:07}.png", image)
        if self._writer is not None:
            self._writer.add_image("samples", image, step)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _rewrite_csv(self) -> None:
        self._columns = list(dict.fromkeys(name for row in self.rows for name in row))
        with (
            write_atomically(self._directory / "log.csv") as temporary_path,
            temporary_path.open("w", newline="") as file,
        ):
            writer = csv.DictWriter(file, self._columns)
            writer.writeheader()
            writer.writerows(self.rows)
