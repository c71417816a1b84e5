"""Linear layers in oneDNN's packed layout, for a CPU, where reading weights is most of a step.

For the few rows of a decode step, torch's own multiply takes half as long again.
"""

from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

_TYPICAL_ROWS = 16


class _PackedLinear(nn.Module):
    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = plain.in_features, plain.out_features
        self.weight = torch.ops.mkldnn._reorder_linear_weight(plain.weight.detach(), _TYPICAL_ROWS)
        self.bias = None if plain.bias is None else plain.bias.detach()

    def forward(self, input: Tensor) -> Tensor:
        multiply = torch.ops.mkldnn._linear_pointwise.default
        output: Tensor = multiply(input, self.weight, self.bias, "none", [], "")
        return output


def pack_linear_layers(model: PreTrainedModel) -> None:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    on_cpu = model.device.type == "cpu" and model.dtype == torch.float32
    if not (on_cpu and is_x86 and torch.backends.mkldnn.is_available()):
        return
    # A packed weight cannot be read directly. The layers that a model lets tensor parallelism
    # split are the ones that it only ever calls.
    called = [pattern for pattern, style in model.tp_plan.items() if "wise" in str(style)]
    names = [name for name, module in model.named_modules() if type(module) is nn.Linear]
    for name in names:
        if any(fnmatchcase(name, pattern) for pattern in called):
            model.set_submodule(name, _PackedLinear(model.get_submodule(name)))
