"""A GPU that CUDA cannot use. NVML's count and `nvidia-smi` stand in for the card."""

import os

import pytest
import torch

from endturn.core.errors import SetupError
from endturn.launch.engines import choose_engine
from endturn.launch.options import ModelOptions


@pytest.fixture
def unusable_gpu(monkeypatch, tmp_path):
    if torch.cuda.is_available():
        pytest.skip("this machine's GPU works")
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 535.104.05\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


@pytest.mark.parametrize("engine", ["auto", "vllm", "transformers"])
def test_start_stops_and_names_the_driver(unusable_gpu, monkeypatch, engine):
    if engine == "vllm":
        pytest.importorskip("vllm")
    # Importing vLLM sets this, and torch then calls any GPU that NVML counts available.
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    with pytest.raises(SetupError, match=r"NVIDIA driver 535\.104\.05.*CUDA_VISIBLE_DEVICES"):
        choose_engine(ModelOptions(engine=engine))
    assert os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] == "1"


@pytest.mark.slow
def test_compatibility_libraries_are_tried_in_a_new_process(unusable_gpu, monkeypatch):
    pytest.importorskip("vllm")
    monkeypatch.setenv("VLLM_ENABLE_CUDA_COMPATIBILITY", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # It must not be believed.
    with pytest.raises(SetupError, match=r"NVIDIA driver 535\.104\.05: .*(NVIDIA driver|CUDA)"):
        choose_engine(ModelOptions())


def test_machine_without_a_gpu_serves_on_the_cpu(unusable_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert choose_engine(ModelOptions()) == "transformers"
