"""`raydialog tune`, `train` and `configs`."""

import os
import re
import signal
import sys
from typing import Annotated

import typer

from raydialog.errors import InputError
from raydialog.terminal import text_table

_OVERRIDE = re.compile(r"[\w.-]+=")

Config = Annotated[
    str, typer.Argument(metavar="NAME|FILE.yaml", help="`raydialog configs` lists the names.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Such as seed=0,1 loss.alpha=0.1 train.epochs=4"),
]
_OUT = "A folder, s3:// or gs://; by default under runs/. The same one resumes or extends."
Out = Annotated[str | None, typer.Option(metavar="DIR", help=_OUT)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_OptionalConfig = Annotated[
    str | None,
    typer.Argument(
        metavar="[NAME|FILE.yaml]",
        help="`raydialog configs` lists the names. Without one, only the overrides apply.",
    ),
]
_DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the plan, and train nothing.")]


def tune(
    config: _OptionalConfig = None,
    overrides: Overrides = None,
    out: Out = None,
    dry_run: _DryRun = False,
    as_json: Json = False,
) -> None:
    """Run a config's search over seeds and settings, and say what it found."""
    _run(config, overrides or [], out, dry_run, as_json, search=True)


def train(
    config: _OptionalConfig = None,
    overrides: Overrides = None,
    out: Out = None,
    dry_run: _DryRun = False,
    as_json: Json = False,
) -> None:
    """Run one trial: a config without its search."""
    _run(config, overrides or [], out, dry_run, as_json, search=False)


def configs() -> None:
    """List the configs that come with raydialog."""
    from raydialog.config.loading import shipped_configs

    print(text_table(list(shipped_configs().items()), left=(0, 1)))


def _run(
    first_argument: str | None,
    overrides: list[str],
    out: str | None,
    dry_run: bool,
    as_json: bool,
    search: bool,
) -> None:
    from raydialog.api import plan_run, run

    if first_argument is None:
        raise InputError(
            "give a config or KEY=VALUE settings; `raydialog configs` lists the configs"
        )
    if as_json and not dry_run:
        raise InputError("--json needs --dry-run; for results, use `raydialog report DIR --json`")
    config: str | dict[str, object] = first_argument
    if _OVERRIDE.match(first_argument) and not os.path.isfile(first_argument):  # noqa: PTH113 (never raises)
        config, overrides = {}, [first_argument, *overrides]
    if dry_run:
        plan = plan_run(config, overrides, out, search=search)
        print(plan.format_json() if as_json else plan.format_text())
        return
    # `ray job stop` sends this, and it would otherwise end Python with nothing tidied.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    outcome = run(config, overrides, out, search=search, live=True)
    print(f"\n{outcome.summary}")
    if outcome.failed:
        raise typer.Exit(1)
