"""Plots the front-end figures: a bar for each median, and a dot for each round."""

from matplotlib import rc_context
from matplotlib.figure import Figure

OURS, OTHERS = "#1f6feb", "#9aa4af"


def draw(panels, path):
    heights = [len(servers) + 0.5 for servers in panels.values()]
    figure = Figure(figsize=(7, 0.46 * sum(heights)), layout="constrained")
    all_axes = figure.subplots(len(panels), height_ratios=heights)
    for axes, (title, servers) in zip(all_axes, panels.items(), strict=True):
        for name in sorted(servers, key=str.lower, reverse=True):
            median, rounds = servers[name]["median"], servers[name].get("rounds", [])
            axes.barh(name, median, color=OURS if name.startswith("endturn") else OTHERS)
            axes.plot(rounds, [name] * len(rounds), ".", color="black", markersize=4)
            end = max(median, *rounds, 0), name
            axes.annotate(f"{median:.3g}", end, (6, 0), textcoords="offset points", va="center")
        axes.set_title(title, loc="left", fontsize="medium", fontweight="bold")
        axes.margins(x=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(exist_ok=True)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
