"""Where a policy is loaded, in which precision, and for what."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from raydialog.errors import InputError

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Placement:
    """A large model must be loaded straight to where it is used: there is no room for a copy."""

    device: str = "cpu"
    """As `train.device`."""
    precision: str = "float32"
    """As `train.precision`."""
    use: Literal["training", "inference", "sharding"] = "training"
    """Weights that are trained are float32. A model that is to be sharded waits on the host."""


CPU = Placement()


def choose_device(setting: str) -> "torch.device":
    import torch

    if setting == "cuda" and not torch.cuda.is_available():
        raise InputError("train.device=cuda, but torch finds no CUDA device here")
    return torch.device("cuda" if setting != "cpu" and torch.cuda.is_available() else "cpu")


def choose_precision(setting: str, device: "torch.device") -> "torch.dtype":
    """`auto` is bf16 only where the hardware has it: emulated, it is some 20 times slower."""
    import torch

    if setting != "auto":
        return torch.bfloat16 if setting == "bf16" else torch.float32
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if native else torch.float32
