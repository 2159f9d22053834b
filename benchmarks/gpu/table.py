"""Runs the workloads. They compile in parallel, and are timed in turn once all are ready."""

import multiprocessing
import sys
import time
from argparse import ArgumentParser
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median
from threading import Barrier
from typing import NamedTuple

import torch
import triton

from benchmarks.gpu.workloads import WORKLOADS, Call, Row


class Timing(NamedTuple):
    #: The GPU's time with a cold L2 cache, and the wall time of consecutive calls from Python.
    device_ms: float
    call_ms: float
    megabytes: float


type RowTimings = tuple[str, str, dict[str, Timing]]


def check_results(row: Row) -> None:
    for name, call in row.calls.items():
        call(), call()  # Compilation, autotuning and graph capture.
        results = call()
        if name not in row.unchecked:
            for index, (actual, expected) in enumerate(zip(results, row.expected, strict=False)):
                error = (actual.double() - expected).norm() / expected.double().norm()
                if not error <= row.tolerance:
                    raise ValueError(f"{row.label}: output {index} of {name} has error {error:.2g}")


def measure_call(call: Call) -> Timing:
    torch.cuda.reset_peak_memory_stats()
    allocated = torch.cuda.memory_allocated()
    call()
    megabytes = (torch.cuda.max_memory_allocated() - allocated) / 1e6
    durations = []
    for _ in range(3):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(5):
            call()
        torch.cuda.synchronize()
        durations.append((time.perf_counter() - started) * 1000 / 5)
    call_ms = median(durations)
    # The GPU sleeps while Python queues the call, so the events measure no launch overhead.
    sleep_cycles, cache = int(4e6 * (call_ms + 0.2)), torch.empty(2**26, device="cuda")
    durations = []
    for _ in range(7):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(sleep_cycles)
        cache.sum()
        start.record()
        call()
        end.record()
        end.synchronize()
        durations.append(start.elapsed_time(end))
    return Timing(median(durations), call_ms, megabytes)


def run_workload(index: int, barrier: Barrier, lock: AbstractContextManager) -> list[RowTimings]:
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    torch._dynamo.config.recompile_limit = 64
    try:
        rows = list(WORKLOADS[index]())
        for row in rows:
            check_results(row)
            row.expected = ()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    finally:
        barrier.wait()
    with lock:
        return [
            (row.table, row.label, {name: measure_call(call) for name, call in row.calls.items()})
            for row in rows
        ]


def format_table(rows: list[tuple[str, dict[str, Timing]]]) -> list[str]:
    names = list(rows[0][1])
    baselines = [name for name in names if name in ("eager", "compiled")]
    summary = ["Speed-up", "Memory, MB"] if baselines else ["Share of copy bandwidth"]
    lines = [["", *names, *summary], ["---"] * (1 + len(names) + len(summary))]
    for label, timings in rows:
        ours = timings["derainops"]
        cells = [f"{timing.device_ms:.3f} ({timing.call_ms:.2f})" for timing in timings.values()]
        if baselines:
            device_ms, call_ms, megabytes = map(min, *(timings[name] for name in baselines))
            cells.append(f"{device_ms / ours.device_ms:.1f}× ({call_ms / ours.call_ms:.1f}×)")
            cells.append(f"{ours.megabytes:.0f} / {megabytes:.0f}")
        else:
            cells.append(f"{timings['copy'].device_ms / ours.device_ms:.0%}")
        lines.append([label, *cells])
    return [f"| {' | '.join(cells)} |" for cells in lines]


def main() -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("docs/results/gpu.md"))
    parser.add_argument("--workloads", type=int, nargs="+", default=range(len(WORKLOADS)))
    options = parser.parse_args()
    context, count = multiprocessing.get_context("spawn"), len(options.workloads)
    tables, status = defaultdict(list), 0
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        barrier, lock = manager.Barrier(count), manager.Lock()
        futures = [pool.submit(run_workload, index, barrier, lock) for index in options.workloads]
        for index, future in zip(options.workloads, futures, strict=True):
            if error := future.exception():
                print(f"workload {index} failed: {error.__cause__ or error}", file=sys.stderr)
                status = 1
                continue
            for table, label, timings in future.result():
                tables[table].append((label, timings))
    lines = [
        f"# {torch.cuda.get_device_name()}",
        "",
        f"From `python -m benchmarks.gpu`, with torch {torch.__version__} and Triton "
        f"{triton.__version__}. Times are in ms: the GPU's, and in brackets a call's from Python. "
        "See the [method](../performance.md#gpu).",
    ]
    for table, rows in tables.items():
        lines += ["", f"## {table}", "", *format_table(rows)]
    options.output.write_text("\n".join(lines) + "\n")
    return status
