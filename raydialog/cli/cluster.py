"""`raydialog cluster ...`."""

import logging
import shlex
import signal
from contextlib import suppress
from itertools import product
from typing import Annotated

import typer

from raydialog.cli.sweeps import Config, Overrides
from raydialog.errors import InputError

log = logging.getLogger(__name__)
app = typer.Typer(help="Try, record and plan sweeps on autoscaling clusters.", no_args_is_help=True)


@app.command()
def local(
    workers: Annotated[int, typer.Option(help="The most workers at once.")] = 2,
    cpus: Annotated[int, typer.Option(help="CPUs of each worker.")] = 1,
    idle_seconds: Annotated[float, typer.Option(help="Until an idle worker is ended.")] = 30,
    upscaling_speed: Annotated[float, typer.Option(help="Workers starting per worker up.")] = 1,
    port: Annotated[int, typer.Option(min=0, max=65535, help="For jobs; 0 is any.")] = 8265,
) -> None:
    """Run an autoscaling cluster with a job server on this machine, until Ctrl-C."""
    from raydialog.config.keys import validate
    from raydialog.distributed.cluster.local import Shape, local_cluster

    scaling = {"idle_seconds": idle_seconds, "upscaling_speed": upscaling_speed}
    shape = validate(Shape, {"workers": workers, "cpus": cpus, **scaling})
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), local_cluster(shape, port) as cluster:
        token = f"$(cat {shlex.quote(str(cluster.token_file))})"
        variables = cluster.environment | {"RAY_AUTH_TOKEN": token}
        print(f"# Up to {workers} workers of {cpus} CPU. To use them, in another terminal:")
        print("\n".join(f"export {name}={value}" for name, value in variables.items()))
        print("# ray job submit -- python -m raydialog.tune demo", flush=True)
        cluster.head.wait()
        raise InputError("the cluster's head has ended")
    log.info("The cluster has stopped.")


@app.command()
def experiment(
    config: Config,
    overrides: Overrides = None,
    workers: Annotated[str, typer.Option(metavar="LIST", help="The most at once.")] = "1,2",
    cpus: Annotated[str, typer.Option(metavar="LIST", help="Of each worker.")] = "1",
    idle_seconds: Annotated[str, typer.Option(metavar="LIST")] = "10",
    upscaling_speed: Annotated[str, typer.Option(metavar="LIST")] = "1",
    out: Annotated[str, typer.Option(metavar="DIR", help="A new folder.")] = "runs/autoscaling",
) -> None:
    """Run a sweep as a job on a local cluster of each combination, and compare them."""
    from raydialog.config.keys import validate
    from raydialog.distributed.cluster.experiment import run_experiment
    from raydialog.distributed.cluster.local import Shape
    from raydialog.distributed.cluster.recorder import FIGURE, summary_text
    from raydialog.sweeps.lock import resolve_out

    grid = product(*map(_items, (workers, cpus, idle_seconds, upscaling_speed)))
    shapes = [validate(Shape, dict(zip(Shape.model_fields, row, strict=True))) for row in grid]
    folder = resolve_out(out)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    timelines = run_experiment(config, overrides or [], list(dict.fromkeys(shapes)), folder)
    print(f"{summary_text(timelines)}\nFigure: {folder / FIGURE}")


@app.command()
def record(
    sweep: Annotated[str, typer.Argument(metavar="DIR", help="The sweep's --out.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="Is added to.")] = "runs/recordings",
    label: Annotated[str | None, typer.Option(help="By default, the sweep's folder.")] = None,
    linger: Annotated[float, typer.Option(help="Most seconds to wait for nodes to go.")] = 900,
) -> None:
    """Record the nodes and trials of the cluster at RAY_ADDRESS while a sweep runs."""
    from raydialog.distributed.cluster import recorder
    from raydialog.sweeps.lock import resolve_out

    watched, folder = resolve_out(sweep), resolve_out(out)
    timelines = recorder.read_timelines(folder)
    recorder.record(recorder.Recording(watched, folder, label or watched.name, linger), timelines)
    print(f"{recorder.summary_text(timelines)}\nFigure: {folder / recorder.FIGURE}")


@app.command()
def plan(
    config: Config,
    measured: Annotated[str, typer.Option(metavar="DIR", help="A short sweep of this config.")],
    overrides: Overrides = None,
    nodes: Annotated[str, typer.Option(metavar="LIST")] = "1,4,16,64",
    trials_per_node: Annotated[int, typer.Option(min=1)] = 1,
    boot_seconds: Annotated[float, typer.Option(min=0, help="If none was measured.")] = 0,
    idle_seconds: Annotated[float, typer.Option(min=0, help="The idle timeout.")] = 0,
) -> None:
    """Estimate a sweep's time and node-hours, from a short run of it."""
    from raydialog.analysis.formats import Column, Table, counted
    from raydialog.analysis.timing import duration
    from raydialog.config.loading import load_experiment
    from raydialog.distributed.cluster.estimates import Fleet, estimate, measure
    from raydialog.storage import Location

    if not all(count.isdecimal() and int(count) for count in _items(nodes)):
        raise InputError(f"--nodes {nodes} should be whole numbers above 0, such as 1,4,16")
    planned = load_experiment(config, overrides or [])
    found = measure(planned, Location.of(measured))
    rows: list[list[str | float]] = []
    for count in map(int, _items(nodes)):
        fleet = Fleet(count, trials_per_node, boot_seconds, idle_seconds)
        guess = estimate(found.workload, fleet)
        rows.append([f"{count:,}", duration(guess.seconds), guess.node_seconds / 3600])
    columns = [Column("n", "nodes"), Column("t", "estimated time"), Column("h", "node-hours", 3)]
    trials = counted(found.trials, "trial")
    print(f"Estimates for {trials} of {counted(found.cpus, 'CPU')}, {trials_per_node} to a node:")
    print(Table("plan", columns, rows).text())
    if found.unmeasured:
        print(f"Some values of {', '.join(found.unmeasured)} weren't measured, and may cost more.")
    if planned.tuner.asha:
        print("These are for every trial running to its end; ASHA will stop some.")


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.strip("[]").split(",")]
