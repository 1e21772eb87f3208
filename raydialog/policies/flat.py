"""A module's trained parameters as one vector, which is cheap to update, add, send and save."""

import copy

import torch
from torch import Tensor, nn


def trained_parameters(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def flatten_weights(module: nn.Module) -> Tensor:
    """Move the trained parameters into one vector, of which they become views."""
    flat = torch.cat([parameter.detach().flatten() for parameter in trained_parameters(module)])
    point_at(module, flat)
    return flat


def point_at(module: nn.Module, flat: Tensor) -> None:
    """Make the trained parameters views of a vector that is laid out as `flatten_weights`."""
    parameters = trained_parameters(module)
    for parameter, view in zip(parameters, _views(flat, parameters), strict=True):
        parameter.data = view


def flatten_gradients(module: nn.Module) -> Tensor:
    """A vector of zeros, laid out as `flatten_weights`, into which backward passes will add."""
    parameters = trained_parameters(module)
    flat = parameters[0].new_zeros(sum(parameter.numel() for parameter in parameters))
    for parameter, view in zip(parameters, _views(flat, parameters), strict=True):
        parameter.grad = view
    return flat


def replica[Module: nn.Module](module: Module) -> Module:
    """A copy that shares the weights, and has gradients of its own for another thread to fill."""
    shared = {
        id(parameter): nn.Parameter(parameter.data, parameter.requires_grad)
        for parameter in module.parameters()
    }
    return copy.deepcopy(module, shared)


def _views(flat: Tensor, parameters: list[nn.Parameter]) -> list[Tensor]:
    pieces = flat.split([parameter.numel() for parameter in parameters])
    return [piece.view_as(parameter) for piece, parameter in zip(pieces, parameters, strict=True)]
