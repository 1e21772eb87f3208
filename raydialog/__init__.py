"""Train dialogue models on rewards that have no gradient, and learn whether it helped."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raydialog.analysis.results import load_results, load_steps
    from raydialog.api import evaluate, load, sweep, train
    from raydialog.config.settings import SamplingSettings
    from raydialog.errors import InputError
    from raydialog.partners.turn import Turn
    from raydialog.policies.decoding import Decoding

# torch reads this when it is imported. Its threads would otherwise spin for milliseconds after each
# operation, which makes a large model four times as slow beside one busy process.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")

__all__ = [
    "Decoding",
    "InputError",
    "SamplingSettings",
    "Turn",
    "evaluate",
    "load",
    "load_results",
    "load_steps",
    "sweep",
    "train",
]

_HOMES = {
    "Decoding": "policies.decoding",
    "InputError": "errors",
    "SamplingSettings": "config.settings",
    "Turn": "partners.turn",
    "load_results": "analysis.results",
    "load_steps": "analysis.results",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that the command line starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'raydialog' has no attribute {name!r}")
    return getattr(import_module(f"raydialog.{_HOMES.get(name, 'api')}"), name)
