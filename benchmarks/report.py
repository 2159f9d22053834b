"""Writes docs/results: `python -m benchmarks.report RESULTS.json`, from pytest-benchmark's file."""

import json
import sys
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

BASELINES = ("eager", "autocast", "compiled", "onnxruntime", "openvino")
CHARTED_WORKLOADS = (
    "IRNN 4×",
    "Criss-cross 2×",
    "Criss-cross with depth 1×128",
    "Criss-cross with depth 4×",
    "ChannelFusion 1×128",
    "ChannelFusion 4×",
    "semi-raingan 512",
    "dr-net 480",
    "semi-raingan-lite 320",
    "semi-raingan-lite 8",
    "semi-raingan 1×",
    "accelerate_model",
)


def group_results(results):
    """For each workload, implementation and layout: median milliseconds and peak megabytes."""
    workloads = defaultdict(lambda: defaultdict(dict))
    for run in results["benchmarks"]:
        info = run["extra_info"]
        workloads[run["group"]][info["implementation"]][info["layout"]] = (
            1e3 * run["stats"]["median"],
            info["megabytes"],
        )
    return workloads


def get_fastest_baseline(timings):
    return min(cost for baseline in BASELINES for cost in timings[baseline].values())


def format_number(x):
    return f"{x:.0f}" if x >= 100 else f"{x:.3g}"


def format_table(workloads):
    columns = [
        "derainops",
        *(x for x in ("cuda", *BASELINES, "cat") if any(t[x] for t in workloads.values())),
    ]
    yield f"| Workload | {' | '.join(columns)} | Speed-up | MB, ours | MB, baseline |"
    yield "|---" * (len(columns) + 4) + "|"
    for workload, timings in workloads.items():
        ours, (baseline, baseline_memory) = (
            timings["derainops"].values(),
            get_fastest_baseline(timings),
        )
        cells = [
            " / ".join(format_number(ms) for ms, _ in timings[name].values()) for name in columns
        ]
        cells.append(" / ".join(f"{baseline / ms:.1f}×" for ms, _ in ours))
        cells += [
            " / ".join(f"{megabytes:.0f}" for _, megabytes in ours),
            f"{baseline_memory:.0f}",
        ]
        yield f"| {workload} | {' | '.join(cells)} |"


def draw_chart(workloads, title, path):
    charted = {
        workload: t
        for workload, t in reversed(workloads.items())
        if workload.startswith(CHARTED_WORKLOADS)
    }
    speedups = [
        get_fastest_baseline(t)[0] / t["derainops"]["channels-last"][0] for t in charted.values()
    ]
    figure, axes = plt.subplots(figsize=(9, 0.32 * len(charted) + 1), layout="constrained")
    axes.bar_label(axes.barh(list(charted), speedups, color="#2a6fb0"), fmt="{:.1f}×", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Speed over the fastest baseline (channels-last)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.savefig(path, dpi=90)


def main(source):
    results = json.loads(Path(source).read_text())
    machine, workloads = results["machine_info"], group_results(results)
    title = "{cpu[brand_raw]}, {device}, {threads} threads, torch {torch}".format(**machine)
    page = Path("docs/results", machine["device"].lower().replace(" ", "-") + ".md")
    page.parent.mkdir(exist_ok=True)
    draw_chart(workloads, title, page.with_suffix(".png"))
    legend = (
        "Written by `make benchmark`; [performance](../performance.md) gives the method. Times are "
        "milliseconds. A pair is contiguous / channels-last. Speed-ups and the baseline's memory "
        "are those of the fastest baseline in either layout."
    )
    lines = [
        f"# {title}",
        "",
        legend,
        "",
        f"![Speed-ups]({page.stem}.png)",
        "",
        *format_table(workloads),
        "",
    ]
    page.write_text("\n".join(lines))
    print(f"wrote {page}")


if __name__ == "__main__":
    main(*sys.argv[1:])
