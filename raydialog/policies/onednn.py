"""A linear layer's product on a CPU, through oneDNN where that is faster than torch's own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor, nn

_FEW_ROWS = 128
_LEAST_WEIGHTS = 500_000
_MOST_PACKED_BYTES = 1e9
_IS_X86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
_HAS_ONEDNN = _IS_X86 and torch.backends.mkldnn.is_available()
_HAS_BF16 = torch.cpu.get_capabilities().get("avx512_bf16")
_onednn = torch.ops.mkldnn  # Its operators are private, but torch's own compiler calls them.


class _Packer:
    """Copies of weights in oneDNN's layout, each made when it is first needed."""

    def __init__(self, rows: int) -> None:
        self._rows, self._room = rows, _MOST_PACKED_BYTES
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        """By address. Each original is held too, so that no other can take its place."""

    def copy_of(self, weight: Tensor) -> Tensor | None:
        if (address := weight.data_ptr()) not in self._copies:
            if weight.nbytes > self._room or not (weight.dtype == torch.float32 or _HAS_BF16):
                return None
            self._room -= weight.nbytes
            copy = _onednn._reorder_linear_weight(weight.detach(), self._rows)
            self._copies[address] = weight, copy
        return self._copies[address][1]


_PACKER = ContextVar[_Packer | None]("packer", default=None)


@contextmanager
def packing_weights(rows: int) -> Iterator[None]:
    """For many products of about so many rows, each of which would otherwise pack its weight."""
    token = _PACKER.set(_Packer(rows) if _HAS_ONEDNN and 4 <= rows <= _FEW_ROWS else None)
    try:
        yield
    finally:
        _PACKER.reset(token)


def linear(
    inputs: Float[Tensor, "... in"], weight: Float[Tensor, "out in"], bias: Tensor | None
) -> Float[Tensor, "... out"]:
    """As torch's `linear`."""
    if not (_HAS_ONEDNN and weight.is_cpu) or torch.is_grad_enabled():
        return nn.functional.linear(inputs, weight, bias)
    is_cast = weight.dtype == torch.float32 and torch.is_autocast_enabled("cpu")
    if not is_cast and (packed := _packed(weight)) is not None:
        return _product(inputs.to(weight.dtype), packed, bias)
    is_plain = weight.dtype == torch.float32 and not is_cast and weight.is_contiguous()
    if not is_plain or weight.numel() < _LEAST_WEIGHTS:
        return nn.functional.linear(inputs, weight, bias)
    flat = inputs.reshape(-1, inputs.shape[-1]).contiguous()
    if len(flat) > _FEW_ROWS:
        return _product(inputs, weight, bias)
    # It packs its second factor, which had better be the smaller.
    outputs = _product(weight, flat, None).T.contiguous()
    return (outputs if bias is None else outputs.add_(bias)).view(*inputs.shape[:-1], -1)


def frozen(weight: Float[Tensor, "out in"], bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """A layer for many calls without a gradient, with its weight packed once."""
    if not (_HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32):
        return partial(nn.functional.linear, weight=weight, bias=bias)
    packed = _onednn._reorder_linear_weight(weight.detach(), _FEW_ROWS // 4)
    return partial(_product, right=packed, bias=bias)


def freeze_layers(model: nn.Module) -> None:
    """Make a float32 model's linear layers `frozen`, if there is room for their packed copies."""
    layers = [each for each in model.modules() if type(each) is nn.Linear]
    if sum(layer.weight.nbytes for layer in layers) <= _MOST_PACKED_BYTES:
        for layer in layers:
            layer.forward = frozen(layer.weight, layer.bias)  # type: ignore[assignment]


def shifted_product(
    inputs: Float[Tensor, "row in"], weight: Float[Tensor, "out in"], shift: Float[Tensor, "row 1"]
) -> Float[Tensor, "row out"]:
    """inputs @ weight.T + shift, which is rounded only once it has been shifted."""
    if not weight.is_cpu or (packed := _packed(weight)) is None:
        return torch.addmm(shift, inputs, weight.T)
    shifts = shift.expand(-1, len(weight))
    return _onednn._linear_pointwise.binary(inputs, shifts, packed, None, "add")


def _packed(weight: Tensor) -> Tensor | None:
    return packer.copy_of(weight) if (packer := _PACKER.get()) else None


def _product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return _onednn._linear_pointwise.default(left, right, bias, "none", [], "")
