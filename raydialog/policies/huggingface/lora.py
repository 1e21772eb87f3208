"""peft's LoRA layer in fewer operations, as a decoding step calls it hundreds of times."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor


class FusedLora(lora.Linear):
    """Adds the adapter's product straight into the base layer's output."""

    def forward(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        outputs = self.base_layer(x)
        down, up = self.lora_A["default"].weight, self.lora_B["default"].weight
        if down.dtype != outputs.dtype:
            x, down, up = (each.to(outputs.dtype) for each in (x, down, up))
        narrow, flat = (each.flatten(0, -2) for each in (x @ down.T, outputs))
        # Adding to a view in place would cost the backward pass a copy.
        add = flat.addmm if torch.is_grad_enabled() else flat.addmm_
        return add(narrow, up.T, alpha=self.scaling["default"]).view_as(outputs)


def fuse_adapters(model: Any) -> None:
    """Swap it in for plain LoRA. Variants such as DoRA stay peft's."""
    for layer in model.modules():
        if type(layer) is lora.Linear and not layer.lora_variant and not layer.lora_bias["default"]:
            layer.__class__ = FusedLora
