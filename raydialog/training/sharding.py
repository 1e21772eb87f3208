"""A large model's weights, gradients and Adam's moments, shared out between learners by FSDP2."""

from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

from raydialog.config.settings import Settings
from raydialog.policies.flat import flatten_weights, trained_parameters
from raydialog.policies.huggingface.sizes import blocks_of
from raydialog.policies.placement import Placement, choose_device
from raydialog.policies.policy import Policy
from raydialog.training.microbatches import DataParallelRank
from raydialog.training.optimiser import AllReduce, Vector
from raydialog.training.task import Task


class Shards:
    """One learner's share of a policy. It stands in for `Replicas`.

    Every learner must make the same passes through the sharded policy, in the same order. So the
    first also has a whole copy, in the precision of the products, to sample, evaluate and save.
    """

    def __init__(self, settings: Settings, task: Task, rank: DataParallelRank) -> None:
        self._settings, self._task, self._learners = settings, task, rank.learners
        self._placement = Placement(settings.train.device, settings.train.precision, "inference")
        sharded = task.starting_policy(settings, replace(self._placement, use="sharding"))
        _shard(sharded, choose_device(settings.train.device), rank.learners)
        self.modules = [sharded]
        self._parameters: list[Any] = [*trained_parameters(sharded)]
        *starts, length = accumulate((each.numel() for each in self._parameters), initial=0)
        # FSDP2 deals out each parameter's rows, so a learner's share of one is a single stretch.
        shares = (
            -(-len(each) // rank.learners) * each.shape[1:].numel() for each in self._parameters
        )
        self.vector = Vector(
            length,
            [start + rank.rank * share for start, share in zip(starts, shares, strict=True)],
            [each.to_local().detach().view(-1) for each in self._parameters],
        )
        self.policy, self.weights = self.copy() if rank.rank == 0 else (sharded, torch.zeros(0))

    def copy(self) -> tuple[Policy, Tensor]:
        """A whole policy that is not trained, and its weights."""
        policy = self._task.starting_policy(self._settings, self._placement)
        return policy, flatten_weights(policy)

    @torch.no_grad()
    def copy_to(self, weights: Tensor) -> None:
        """Gather the weights into a whole vector. Learners that need none give an empty one."""
        start = 0
        for parameter in self._parameters:
            whole = parameter.to(self.modules[0].precision).full_tensor().flatten()
            if len(weights):
                weights[start : start + len(whole)] = whole
            start += len(whole)

    def gradients(self, all_reduce: AllReduce) -> list[Tensor]:
        """The sum of the learners' gradients for each part. FSDP2 has left their mean."""
        sharded: Any = self.modules[0]
        sharded.reshard()
        return [
            torch.zeros_like(part)
            if each.grad is None
            else each.grad.to_local().view(-1).mul_(self._learners)
            for each, part in zip(self._parameters, self.vector.parts, strict=True)
        ]


def _shard(policy: Any, device: torch.device, learners: int) -> None:
    """Move a block at a time from the model's files to the device, keeping only this share."""
    mesh = init_device_mesh(device.type, (learners,))
    precision = fsdp.MixedPrecisionPolicy(
        policy.precision, torch.float32, cast_forward_inputs=False
    )
    for module in (*reversed(blocks_of(policy)), policy):
        for parameter in module.parameters():
            if parameter.dtype != torch.float32:
                parameter.data = parameter.data.float()
        # The root stays whole after its forward pass, as the output layer is used after that.
        fsdp.fully_shard(
            module, mesh=mesh, mp_policy=precision, reshard_after_forward=module is not policy
        )
    for method in (
        ("features", "encode") if policy.model.config.is_encoder_decoder else ["features"]
    ):
        fsdp.register_fsdp_forward_method(policy, method)
    policy.sparse_tables = []
