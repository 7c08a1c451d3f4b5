"""Draws the README's table of whole-engine speed-ups: `python scripts/plot_speed.py`. It needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).parents[1]


def main():
    rows = re.findall(r"^\| (.+?) \|.+\| ([\d.]+)× \|$", (ROOT / "README.md").read_text(), re.MULTILINE)
    labels, speed_ups = [label for label, _ in rows], [float(speed_up) for _, speed_up in rows]
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7.5, 0.7 + 0.32 * len(rows)), layout="constrained")
    colors = ["C0" if speed_up >= 1 else "C3" for speed_up in speed_ups]
    bars = axes.barh(labels, [speed_up - 1 for speed_up in speed_ups], left=1, color=colors)
    axes.bar_label(bars, [f"{speed_up}×" for _, speed_up in rows], padding=3)
    axes.axvline(1, color="0.3", linewidth=0.8)
    axes.invert_yaxis()
    axes.set(xscale="log", xlim=(0.7, 1.3 * max(speed_ups)), xlabel="Speed-up of a whole engine, slower CPU")
    axes.set_xticks([1, 2, 4], ["1×", "2×", "4×"])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs/speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
