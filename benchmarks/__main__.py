import json
import random
from functools import partial, reduce
from pathlib import Path

import click

from benchmarks import apis, gpu_race, gpu_rows, memory, report, service
from benchmarks.race import PRESETS, cpu_stage, race
from benchmarks.rows import GROUPS, ROWS


def race_options(rows, rows_help, presets):
    options = (
        click.option("--rows", default=rows, help=f"{rows_help}, with commas between."),
        click.option("--vs", default=",".join(presets), help="llama-server's presets."),
        click.option("--rounds", default=3),
        click.option("--seed", default=random.randrange(10**6), help="By default a fresh one."),
        click.option("--chart", type=Path, help="Draw the ratios into this file."),
        click.option("--save", type=Path, help="Keep every round's figures in this JSON file."),
    )
    return lambda command: reduce(lambda decorated, option: option(decorated), reversed(options), command)


def run_race(make_stage, known, rows, vs, rounds, seed, chart, save):
    results = race(make_stage, rows, list(filter(None, vs.split(","))), rounds, seed)
    if save:
        save.write_text(json.dumps(results))
    print(f"\nSeed {seed}, median of {rounds}.\n\n{report.table(results, known)}\n\n{report.means(results)}")
    if chart:
        report.chart(results, chart)


@click.group(invoke_without_command=True)
@race_options("headline", f"Rows, or the groups {', '.join(GROUPS)}", PRESETS)
@click.pass_context
def main(context, rows, **options):
    """Race llama-server, which is built the first time. Nothing else should run meanwhile."""
    if not context.invoked_subcommand:
        names = [row.__name__ for name in rows.split(",") for row in GROUPS.get(name) or [ROWS[name]]]
        run_race(cpu_stage, ROWS, names, **options)


@main.command()
@race_options(",".join(gpu_rows.ROWS), "Rows", gpu_race.PRESETS)
def simulated(rows, **options):
    """Race with every step held to a GPU's cost curve."""
    run_race(gpu_race.simulated_stage, gpu_rows.ROWS, rows.split(","), **options)


@main.command()
@race_options(",".join(gpu_rows.ROWS), "Rows", gpu_race.PRESETS)
@click.option("--width", default=2048, help="Of the generated model.")
@click.option("--layers", default=16)
def gpu(rows, width, layers, **options):
    """Race on this machine's GPU, with a generated model."""
    run_race(partial(gpu_race.real_stage, width=width, layers=layers), gpu_rows.ROWS, rows.split(","), **options)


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
