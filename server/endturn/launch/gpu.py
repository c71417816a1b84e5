"""Find out whether there is a GPU, and stop the start if there is one that CUDA cannot use."""

import os
import subprocess
import sys
import warnings
from contextlib import suppress

from endturn.core.errors import SetupError

_COMPATIBILITY = "VLLM_ENABLE_CUDA_COMPATIBILITY"
# Importing vLLM sets this variable. torch then asks NVML, which counts unusable GPUs too.
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"
_NVIDIA_SMI_SECONDS = 10


def has_gpu(*, for_vllm: bool) -> bool:
    """Whether the engine can use a GPU. A visible but unusable GPU raises `SetupError`."""
    import torch

    # vLLM's compatibility libraries load only in new processes, and CUDA does not survive a fork.
    needs_new_process = for_vllm and (
        os.environ.get(_COMPATIBILITY, "").strip().lower() in ("1", "true")
        or os.environ.get("VLLM_WORKER_MULTIPROC_METHOD") == "fork"
    )
    fault = _fault_in_new_process() if needs_new_process else _fault()
    if fault is None:
        return True
    if not torch.cuda.device_count():  # This asks NVML, which works with a driver of any age.
        return False
    compatibility = f" On a data-centre GPU, {_COMPATIBILITY}=1 may do instead." * for_vllm
    raise SetupError(
        f"There is a GPU, but torch's CUDA {torch.version.cuda} cannot use it with "
        f"{driver_name()}: {fault.rstrip('.')}. Update the driver, or install a torch built "
        f"for it.{compatibility} To serve on the CPU, set CUDA_VISIBLE_DEVICES to an empty value."
    )


def _fault() -> str | None:
    """Return why CUDA cannot be used in this process, or None if it can."""
    import torch

    asked_nvml = os.environ.pop(_ASK_NVML, None)
    with warnings.catch_warnings(record=True) as caught:  # torch gives its reason as a warning.
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if asked_nvml is not None:
        os.environ[_ASK_NVML] = asked_nvml
    if is_available:
        return None
    return _short_reason(str(caught[-1].message)) if caught else "CUDA finds no device"


def _fault_in_new_process() -> str | None:
    """Return why CUDA cannot be used in a process that starts as vLLM's do, or None if it can."""
    from endturn.engines.vllm.startup import flags  # noqa: F401  # vLLM sets LD_LIBRARY_PATH.

    command = [sys.executable, "-P", "-c", "import torch; torch.cuda.init()"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode == 0:
        return None
    reason = done.stderr.rpartition("Error: ")[2].strip()
    return _short_reason(reason) or f"the check exited with status {done.returncode}"


def _short_reason(message: str) -> str:
    """Return torch's message without its advice and the place in its source."""
    line = message.removeprefix("CUDA initialization: ").partition("\n")[0]
    return line.partition(" Please update")[0].partition(" (Triggered internally")[0]


def driver_name() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError, IndexError):
        versions = subprocess.check_output(command, text=True, timeout=_NVIDIA_SMI_SECONDS)
        return f"NVIDIA driver {versions.split()[0]}"
    return "the installed driver"
