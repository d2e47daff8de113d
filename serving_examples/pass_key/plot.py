"""The losses and the indexers' recall, with a column for each stage."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

_TITLES = {
    "dense": "Dense pre-training",
    "crowded": "Dense, more numbers",
    "warmup": "Indexer warm-up",
    "sparse": "Sparse training",
}
_LOSSES = {"answer": "answer (cross-entropy)", "indexer": "indexer (KL divergence)"}


def plot(history: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(10, 5), layout="constrained")
    losses, recalls = figure.subplots(2, len(_TITLES), sharex="col", sharey="row")
    for column, (stage, title) in enumerate(_TITLES.items()):
        records = [record for record in history if record["stage"] == stage]
        for name, label in _LOSSES.items():
            if points := [(r["step"], r[name]) for r in records if name in r]:
                losses[column].semilogy(*zip(*points, strict=True), label=label)
        losses[column].set_title(title)
        recalls[column].set_xlabel("step")
        if "recall" not in records[0]:
            axes = recalls[column]
            axes.text(0.5, 0.5, "no indexer yet", ha="center", transform=axes.transAxes)
        by_layer = zip(*(r.get("recall", ()) for r in records), strict=True)
        for layer, recall in enumerate(by_layer):
            steps = [record["step"] for record in records]
            recalls[column].plot(steps, recall, f"C{2 + layer}", label=f"layer {layer}")
    losses[0].set_ylabel("loss")
    recalls[0].set(ylabel="recall of the top 128", ylim=(0, 1.05))
    losses[-1].legend(loc="center", fontsize="small")
    recalls[-1].legend()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
