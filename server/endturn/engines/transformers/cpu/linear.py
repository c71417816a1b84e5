"""Replace a model's linear layers with ones that use the fastest kernels."""

from collections import defaultdict
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from endturn.engines.transformers.cpu.kernels import Tuning, tune

# How many weights the kernels are measured on: 128 MiB, which is more than most CPUs can cache.
_SAMPLE_SIZE = 2**25


class Pack:
    """Runs layers that read the same input, such as query, key and value, as one multiply."""

    def __init__(self, layers: list[nn.Linear], tuning: Tuning) -> None:
        biases = [layer.bias for layer in layers if layer.bias is not None]
        self.multiply = tuning.prepare(_weight_of(layers), _stack(biases) if biases else None)
        self._widths = [layer.out_features for layer in layers]
        self._input: Tensor | None = None
        self._unclaimed: dict[int, Tensor] = {}

    def output(self, index: int, input: Tensor) -> Tensor:
        if input is not self._input or index not in self._unclaimed:
            whole = self.multiply(input)
            if len(self._widths) == 1:
                return whole
            self._unclaimed = dict(enumerate(whole.split_with_sizes(self._widths, -1)))
        part = self._unclaimed.pop(index)
        self._input = input if self._unclaimed else None
        return part.contiguous()


class _PackedLinear(nn.Module):
    def __init__(self, plain: nn.Linear, pack: Pack, index: int) -> None:
        super().__init__()
        self.in_features, self.out_features = plain.in_features, plain.out_features
        self.weight = plain.weight.new_empty(0)  # Models read its dtype and device.
        self.bias = None if plain.bias is None else plain.bias.detach()
        self.pack, self._index = pack, index

    def forward(self, input: Tensor) -> Tensor:
        return self.pack.output(self._index, input)


def pack_linear_layers(model: PreTrainedModel) -> bool:
    """Pack the linear layers of a float32 model on a CPU. Return whether any was replaced."""
    on_cpu = model.device.type == "cpu" and model.dtype == torch.float32
    if not (on_cpu and (groups := _packable(model))):
        return False
    tuning = tune(_sample(model, groups), model.get_memory_footprint())
    for names in groups:
        layers = [model.get_submodule(name) for name in names]
        pack = Pack(layers, tuning)
        for index, name in enumerate(names):
            model.set_submodule(name, _PackedLinear(layers[index], pack, index))
    return True


def _packable(model: PreTrainedModel) -> list[list[str]]:
    """Group the names of the layers that can be packed together.

    A packed weight cannot be read directly, so only the layers in the tensor-parallel plan qualify:
    the model only ever calls those. Siblings that the plan splits by column share their input.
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


def _sample(model: PreTrainedModel, groups: list[list[str]]) -> list[Tensor]:
    weights, room = [], _SAMPLE_SIZE
    for names in groups:
        weight = _weight_of([model.get_submodule(name) for name in names])
        weights.append(weight[: room // weight.shape[1] + 1])
        if (room := room - weight.numel()) <= 0:
            break
    return weights


def _weight_of(layers: list[nn.Linear]) -> Tensor:
    return _stack([layer.weight for layer in layers])


def _stack(tensors: list[nn.Parameter] | list[Tensor]) -> Tensor:
    """Concatenate tensors. A single one is not copied, since the embedding may share it."""
    return (torch.cat(list(tensors)) if tensors[1:] else tensors[0]).detach()
