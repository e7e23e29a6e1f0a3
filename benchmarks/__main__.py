import json
import random
from pathlib import Path

import click

from benchmarks import apis, memory, report, service
from benchmarks.race import PRESETS, race
from benchmarks.rows import GROUPS, ROWS


@click.group(invoke_without_command=True)
@click.option("--rows", default="headline", help=f"Rows, or the groups {', '.join(GROUPS)}, with commas between.")
@click.option("--vs", default=",".join(PRESETS), help="llama-server's presets.")
@click.option("--rounds", default=3)
@click.option("--seed", default=random.randrange(10**6), help="By default a fresh one.")
@click.option("--chart", type=Path, help="Draw the ratios into this file.")
@click.option("--save", type=Path, help="Keep every round's figures in this JSON file.")
@click.pass_context
def main(context, rows, vs, rounds, seed, chart, save):
    """Race llama-server, which is built the first time. Nothing else should run meanwhile."""
    if context.invoked_subcommand:
        return
    names = [row.__name__ for name in rows.split(",") for row in GROUPS.get(name) or [ROWS[name]]]
    results = race(names, list(filter(None, vs.split(","))), rounds, seed)
    if save:
        save.write_text(json.dumps(results))
    print(f"\nSeed {seed}, median of {rounds}.\n\n{report.table(results)}\n\n{report.means(results)}")
    if chart:
        report.chart(results, chart)


@main.command("memory", help=memory.__doc__)
@click.option("--requests", default=5000)
def measure_memory(requests):
    memory.measure(requests)


@main.command("apis", help=apis.__doc__)
@click.option("--rounds", default=7)
def measure_apis(rounds):
    apis.measure(rounds)


@main.command("service", help=service.__doc__)
def measure_service():
    service.measure()


main()
