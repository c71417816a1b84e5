"""Compare tokens per second through endturn with a bare llama-server on the same settings."""

import tempfile
from pathlib import Path

from benchmarks import servers
from benchmarks.rounds import compare, in_turns, report
from tests.support.gguf import convert
from tests.support.models import copy_smol
from tests.support.server import ROOT

PROGRAM = ROOT / ".tools/bin/llama-server"
SLOTS, CONTEXT = 16, 512
BARE = (
    *("--parallel", SLOTS, "--ctx-size", CONTEXT * SLOTS, "--threads-http", 2 * SLOTS + 2),
    *("--no-context-shift", "--no-webui", "--offline", "--log-verbosity", 1),
)
OURS = ("--llama-server", PROGRAM, "--max-num-seqs", SLOTS, "--max-model-len", CONTEXT)
# top_k 1 is what endturn sends for a greedy request, and llama.cpp's fastest setting.
LOAD = {"tokens": 32, "sentences": 1, "ignore_eos": True, "top_k": 1}


def main():
    with tempfile.TemporaryDirectory() as folder:
        model = convert(copy_smol(Path(folder)), Path(folder, "smol.gguf"))
        contenders = {
            "bare": servers.Target([PROGRAM, "--model", model, *BARE], model),
            "endturn": servers.endturn(model, *OURS),
        }
        with servers.side_by_side(contenders) as targets:
            for clients in 1, SLOTS:
                runs = in_turns(targets, 5, requests=clients, clients=clients, **LOAD)
                report(f"tokens_per_s, {clients} at once", compare(runs, "tokens_per_s", "bare"))


if __name__ == "__main__":
    main()
