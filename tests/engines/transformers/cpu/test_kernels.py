"""Whichever kernel is chosen, a weight keeps its value."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from endturn.engines.transformers.cpu.kernels import (
    Tuning,
    choose,
    half_width,
    onednn,
    plain,
    tune,
    works,
)

on_x86 = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="it needs AVX2"
)


@on_x86
@settings(max_examples=30)
@given(
    stored=st.sampled_from([torch.bfloat16, torch.float16]),
    exponent=st.integers(-12, 12),
    shape=st.tuples(st.integers(1, 70), st.integers(1, 600)),
)
def test_half_width_weights_are_exact(stored, exponent, shape):
    torch.manual_seed(0)
    spread = 2.0 ** torch.randint(exponent - 28, exponent, shape)
    weight = ((torch.rand(shape) + 1) * torch.randn(shape).sign() * spread).to(stored).float()
    assert torch.equal(half_width(weight, None)(torch.eye(shape[1])), weight.T)


@pytest.mark.parametrize("value", [1 + 2**-20, float("inf"), float("nan")])
def test_weight_that_half_width_would_change_stays_in_float32(value):
    weight = torch.ones(300, 300)
    weight[-1, -1] = value
    multiply = Tuning(half_width, half_width, half_width).prepare(weight, None)
    last = multiply(torch.eye(300)[-1:])[0, -1]
    torch.testing.assert_close(last, weight[-1, -1], rtol=0, atol=0, equal_nan=True)


@on_x86
@pytest.mark.parametrize("kernel", [onednn, half_width])
def test_installed_torch_has_the_kernel(kernel):
    assert works(kernel)


def missing(*_):
    raise AttributeError("no such operator")


@pytest.mark.parametrize("change", ["dropped", "other result", "other signature"])
def test_layers_stay_plain_when_torch_drops_or_changes_an_operator(monkeypatch, change):
    def changed(operator):
        return {
            "dropped": missing,
            "other result": lambda weight, other: operator(weight * 2, other),
            "other signature": lambda weight: weight,
        }[change]

    for space, name in [("mkldnn", "_reorder_linear_weight"), ("quantized", "linear_prepack_fp16")]:
        operators = getattr(torch.ops, space)
        monkeypatch.setattr(operators, name, changed(getattr(operators, name)))
    assert not works(onednn)
    assert not works(half_width)
    assert tune([torch.ones(64, 64)], 0) == Tuning(plain, plain, plain)


SECONDS = st.lists(st.floats(0.001, 1), min_size=3, max_size=3)


@given(timings=st.fixed_dictionaries(dict.fromkeys([plain, onednn, half_width], SECONDS)))
def test_choice_never_loses_to_plain_and_holds_two_copies_at_most(timings):
    tuning = choose(timings, has_room=True)
    kernels = tuning.lone, tuning.batch, tuning.prompt
    assert all(timings[kernel][size] <= timings[plain][size] for size, kernel in enumerate(kernels))
    assert len(set(kernels) - {plain}) <= 1


def test_one_kernel_serves_all_sizes_when_memory_is_short():
    timings = {plain: [9, 20, 95], onednn: [11, 16, 97], half_width: [7, 15, 107]}
    assert choose(timings, has_room=True) == Tuning(half_width, half_width, plain)
    assert choose(timings, has_room=False) == Tuning(half_width, half_width, half_width)


def test_each_size_of_input_goes_to_its_kernel():
    tuning = Tuning(*(lambda *_, name=name: lambda _: name for name in ("lone", "batch", "prompt")))
    multiply = tuning.prepare(torch.ones(4, 8), None)
    shapes = [(1, 1, 8), (16, 1, 8), (1, 16, 8), (1, 256, 8)]
    assert [multiply(torch.ones(shape)) for shape in shapes] == ["lone", "batch", "batch", "prompt"]
