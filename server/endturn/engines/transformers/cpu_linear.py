"""Linear layers in oneDNN's packed layout, for a CPU, where reading weights is most of a step.

For the few rows of a decode step, torch's own multiply takes half as long again.
"""

import logging
from collections import defaultdict
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from endturn.errors import first_line

log = logging.getLogger(__name__)

_TYPICAL_ROWS = 16


class _Pack:
    """Layers that read the same input, such as query, key and value, as one multiply."""

    def __init__(self, layers: list[nn.Linear]) -> None:
        weight = torch.cat([layer.weight.detach() for layer in layers])
        biases = [layer.bias.detach() for layer in layers if layer.bias is not None]
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
        self._bias = torch.cat(biases) if biases else None
        self._widths = [layer.out_features for layer in layers]
        self._input: Tensor | None = None
        self._unclaimed: dict[int, Tensor] = {}

    def output(self, index: int, input: Tensor) -> Tensor:
        if input is not self._input or index not in self._unclaimed:
            multiply = torch.ops.mkldnn._linear_pointwise.default
            whole: Tensor = multiply(input, self.weight, self._bias, "none", [], "")
            if len(self._widths) == 1:
                return whole
            self._unclaimed = dict(enumerate(whole.split_with_sizes(self._widths, -1)))
        part = self._unclaimed.pop(index)
        self._input = input if self._unclaimed else None
        return part.contiguous()


class _PackedLinear(nn.Module):
    def __init__(self, plain: nn.Linear, pack: _Pack, index: int) -> None:
        super().__init__()
        self.in_features, self.out_features = plain.in_features, plain.out_features
        self.weight = pack.weight  # Models read its dtype and device.
        self.bias = None if plain.bias is None else plain.bias.detach()
        self._pack, self._index = pack, index

    def forward(self, input: Tensor) -> Tensor:
        return self._pack.output(self._index, input)


def pack_linear_layers(model: PreTrainedModel) -> bool:
    """Whether any layer was replaced."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    on_cpu = model.device.type == "cpu" and model.dtype == torch.float32
    if not (on_cpu and is_x86 and _torch_can_pack()):
        return False
    groups = _packable(model)
    for names in groups:
        layers = [model.get_submodule(name) for name in names]
        pack = _Pack(layers)
        for index, name in enumerate(names):
            model.set_submodule(name, _PackedLinear(layers[index], pack, index))
    return bool(groups)


def _torch_can_pack() -> bool:
    """Both operations are private to torch, so any release may drop or change them."""
    layer, input = nn.Linear(32, 16), torch.randn(2, 3, 32)
    try:
        with torch.no_grad():
            torch.testing.assert_close(_Pack([layer]).output(0, input), layer(input))
    except (AssertionError, AttributeError, RuntimeError, TypeError) as error:
        log.info("This torch cannot pack linear layers, so they stay plain: %s", first_line(error))
        return False
    return True


def _packable(model: PreTrainedModel) -> list[list[str]]:
    """A packed weight cannot be read directly. The layers that a model lets tensor parallelism
    split are the ones that it only ever calls, and siblings split by column share their input.
    """
    plan = model.tp_plan
    groups: defaultdict[object, list[str]] = defaultdict(list)
    for name, layer in model.named_modules():
        if type(layer) is not nn.Linear:
            continue
        style = next((str(s) for key, s in plan.items() if fnmatchcase(name, key)), "")
        if "wise" in style:
            siblings = name.rpartition(".")[0], layer.in_features, layer.bias is None
            groups[siblings if style == "colwise" else name].append(name)
    return list(groups.values())
