"""The command line of the private llama-server."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from endturn.core.errors import SetupError, UnknownFlagError
from endturn.model.gguf import Gguf

# The flags that an operator may pass on. They decide where and how fast the model runs. The others
# set what endturn sets itself, at start-up or in each request.
_PASSED_ON = (
    *("--threads", "-t", "--threads-batch", "-tb", "--cpu-mask", "-C", "--cpu-range", "-Cr"),
    *("--cpu-strict", "--prio", "--poll", "--numa"),
    # A build has either --load-mode, or the older flags that it replaced.
    *("--load-mode", "-lm", "--mlock", "--mmap", "--no-mmap"),
    *("--direct-io", "-dio", "--no-direct-io", "-ndio"),
    *("--batch-size", "-b", "--ubatch-size", "-ub", "--flash-attn", "-fa", "--no-repack"),
    *("--gpu-layers", "--n-gpu-layers", "-ngl", "--device", "-dev", "--main-gpu", "-mg"),
    *("--split-mode", "-sm", "--tensor-split", "-ts", "--override-tensor", "-ot"),
    *("--cpu-moe", "-cmoe", "--n-cpu-moe", "-ncmoe", "--fit", "-fit", "--fit-target", "-fitt"),
    *("--cache-type-k", "-ctk", "--cache-type-v", "-ctv", "--no-kv-offload", "-nkvo"),
    *("--cache-ram", "-cram", "--swa-full", "--ctx-checkpoints", "--no-op-offload"),
    *("--rope-scaling", "--rope-scale", "--rope-freq-base", "--rope-freq-scale", "--yarn-orig-ctx"),
    *("--no-warmup", "--check-tensors", "--log-verbosity", "-lv"),
)
_OUR_NAME_FOR = {
    **dict.fromkeys(("--ctx-size", "-c"), "--max-model-len"),
    **dict.fromkeys(("--parallel", "-np"), "--max-num-seqs"),
}
_FLAG = re.compile(r"--?[a-zA-Z]")


@dataclass(frozen=True, slots=True)
class LlamaCppSettings:
    """How to run llama-server."""

    program: str
    context_length: int
    slots: int
    flags: Sequence[str] = ()
    separates_caches: bool = False
    """If set, a sequence may reuse only what its own cache scope left in a slot."""


def find_program(named: str | None) -> str:
    if found := shutil.which(Path(named or "llama-server").expanduser()):
        return found
    if named:
        raise SetupError(f"--llama-server: '{named}' is not a program. Check its path.")
    raise SetupError(
        "A GGUF model needs llama-server, which is not on PATH. Install it with "
        "'brew install llama.cpp' or 'conda install -c conda-forge llama.cpp', "
        "or name it with --llama-server."
    )


def checked_flags(words: Sequence[str]) -> list[str]:
    """Refuse unknown flags, and split `--flag=value`, which llama-server does not accept."""
    checked = []
    for word in words:
        if not _FLAG.match(word):
            checked.append(word)
            continue
        flag, *value = word.split("=", 1)
        if flag in _OUR_NAME_FOR:
            raise SetupError(f"{flag} is set by endturn. Use {_OUR_NAME_FOR[flag]}.")
        if flag not in _PASSED_ON:
            raise UnknownFlagError(flag, ", or one that it passes to llama-server", _PASSED_ON)
        checked += [flag, *value]
    return checked


def command_line(model: Gguf, settings: LlamaCppSettings, port: int) -> list[str]:
    values = {
        "--model": model.path,
        "--host": "127.0.0.1",
        "--port": port,
        "--parallel": settings.slots,
        # llama-server divides this among the slots, so no sequence can use another's room.
        "--ctx-size": settings.context_length * settings.slots,
        # An abandoned request keeps its thread for a moment.
        "--threads-http": 2 * settings.slots + 2,
        "--override-kv": f"tokenizer.ggml.model=str:{_vocab_override(model)}",
        # Its template is never used, but one that it cannot parse would stop its start.
        "--chat-template": "chatml",
    }
    if not {"--log-verbosity", "-lv"}.intersection(settings.flags):
        values["--log-verbosity"] = 1  # Errors only.
    return [
        settings.program,
        *(str(word) for pair in values.items() for word in pair),
        *("--no-jinja", "--no-context-shift", "--no-webui", "--no-slots", "--offline"),
        *settings.flags,
        # The RAM cache restores a prompt for any caller with its prefix. The last flag wins.
        *(("--cache-ram", "0") if settings.separates_caches else ()),
    ]


def _vocab_override(model: Gguf) -> str:
    """Return a vocabulary type under which llama-server sees only whole characters.

    llama-server never sends the id of a token that ends inside a character, and fails a request
    whose text is not UTF-8. Given the wrong type, it leaves byte tokens undecoded and does neither.
    The ids and the logits are the same, and we never read its text.
    """
    return "llama" if model.is_byte_level else "rwkv"
