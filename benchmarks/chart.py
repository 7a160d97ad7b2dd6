"""Draws the README's picture from the first table of docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
TITLE = "Whole programs with SmolLM2-135M, on two cores of an AMD EPYC (Zen 5, AVX-512)"


def main() -> None:
    table = re.search(r"^\|.*?\n\n", (DOCS / "benchmarks.md").read_text(), re.M | re.S)[0]
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines()]
    rows = [row for row in rows[2:] if row]
    labels = [f"{program}: {case}" for program, case, *_ in rows]
    gains = [float(row[4].removesuffix("x")) for row in rows]

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": ""}  # a small file, the same each time
    figure, axes = plt.subplots(figsize=(8.5, 0.8 + 0.28 * len(rows)), layout="constrained")
    colours = ["#1f4e79" if row[0] == rows[0][0] else "#d95f02" for row in rows]
    axes.bar_label(axes.barh(labels, gains, color=colours), fmt="%.1fx", padding=8)
    axes.axvline(1, color="#555", linestyle=":")
    axes.invert_yaxis()
    axes.set(xticks=[0, 1, 2, 3], xlabel="Speed-up over the program's own attention")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(TITLE, fontsize=11)
    figure.savefig(DOCS / "images" / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
