"""Turn a race's results into a Markdown table, its means, and a chart."""

import statistics

from benchmarks.race import OURS


def _median(rounds, key="score"):
    values = [result[key] for result in rounds if key in result]
    return statistics.median(values) if values else None


def ratios(by_server):
    """For each peer that did the work, the median over rounds of ours to theirs."""
    return {
        peer: statistics.median(a["score"] / b["score"] for a, b in zip(by_server[OURS], rounds, strict=True))
        for peer, rounds in by_server.items()
        if peer != OURS and all(result["score"] for result in rounds)
    }


def table(results, rows):
    names = list(next(iter(results.values())))
    lines = [["Row", "Measures", *names, f"First token, ms: {' / '.join(names)}"], ["---"] * (len(names) + 3)]
    for row, by_server in results.items():
        of = ratios(by_server)
        scores = {name: f"{float(f'{_median(rounds):.3g}'):,g}" for name, rounds in by_server.items()}
        peers = [f"{scores[name]} (**{of[name]:.2f}x**)" if name in of else "fails" for name in names[1:]]
        waits = [_median(rounds, "first_token_seconds") for rounds in by_server.values()]
        first = " / ".join(f"{1000 * wait:,.0f}" if wait else "-" for wait in waits) if any(waits) else ""
        busy = _median(by_server[OURS], "busy")
        lines.append([row, rows[row].__doc__, scores[OURS] + (f", {busy:.0%} busy" if busy else ""), *peers, first])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def means(results):
    of = {row: found for row, by_server in results.items() if (found := ratios(by_server))}
    if not of:
        return ""
    peers = list(next(iter(results.values())))[1:]
    worst = {row: min(found.values()) for row, found in of.items()}
    each = (
        f"{statistics.geometric_mean([r[peer] for r in of.values() if peer in r] or [1]):.2f}x {peer}" for peer in peers
    )
    without_extract = statistics.geometric_mean([value for row, value in worst.items() if row != "extract"] or [1])
    aside = f", and {without_extract:.2f}x without extract" * ("extract" in worst)
    return (
        f"Geometric mean: {', '.join(each)}. Against the best preset on each row "
        f"{statistics.geometric_mean(worst.values()):.2f}x{aside}. "
        f"Lowest row {min(worst.values()):.2f}x."
    )


def chart(results, path):
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    rows, peers = list(results), list(next(iter(results.values())))[1:]
    figure, axes = pyplot.subplots(figsize=(9, 3.6), layout="constrained")
    for index, peer in enumerate(peers):
        heights = [ratios(results[row]).get(peer, 0) for row in rows]
        places = [place + (index - (len(peers) - 1) / 2) * 0.28 for place in range(len(rows))]
        axes.bar_label(axes.bar(places, heights, 0.26, label=f"against {peer}"), fmt="%.1f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(rows)), rows)
    axes.set_ylabel("lastword's speed / llama-server's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path, metadata={"Date": None} if str(path).endswith(".svg") else None)
