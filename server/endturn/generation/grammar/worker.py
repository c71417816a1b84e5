"""The process that tries constraints out, so that a slow or crashing one harms nothing else.

It loads xgrammar and the vocabulary once, then forks a child for each socket that the server
passes it. It never compiles anything itself, so it always sees the server go.
"""

import json
import os
import re
import resource
import signal
import socket
import sys
from dataclasses import asdict

import xgrammar
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from endturn.engines.grammar import Grammar
from endturn.errors import shorten
from endturn.generation.grammar.convert import to_ebnf
from endturn.generation.grammar.special_tokens import SpecialTokens, guard

_MAX_MEMORY = 4 << 30
_NATIVE_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?")


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    settings = json.load(sys.stdin.buffer)
    tokenizer = Tokenizer.from_str(settings["tokenizer"])
    vocabulary = xgrammar.TokenizerInfo.from_huggingface(
        PreTrainedTokenizerFast(tokenizer_object=tokenizer),
        vocab_size=settings["vocab_size"],
        stop_token_ids=[settings["eos_token_id"]],
    )
    added = tokenizer.get_added_tokens_decoder()
    special = SpecialTokens(vocabulary, {i for i, token in added.items() if token.special})
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the children.
    try:
        control.sendall(b"!")
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            with socket.socket(fileno=descriptors[0]) as job:
                if os.fork() == 0:
                    try:
                        control.close()
                        _serve(job, vocabulary, special, settings["deadline_s"])
                    finally:
                        os._exit(0)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


def _serve(
    job: socket.socket,
    vocabulary: xgrammar.TokenizerInfo,
    special: SpecialTokens,
    deadline_s: float,
) -> None:
    # Left unhandled, the alarm kills a process even in the middle of native code.
    signal.setitimer(signal.ITIMER_REAL, deadline_s)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))
    job.setblocking(True)
    try:
        kind, value = json.load(job.makefile("rb"))
        grammar = guard(to_ebnf(kind, value, vocabulary), special)
        _try_out(grammar, vocabulary)
        reply = asdict(grammar)
    except KeyError as error:
        reply = {"error": f"it lacks {error}"}
    except Exception as error:  # xgrammar raises many types.
        cause = " ".join(_NATIVE_PREFIX.sub("", str(error)).split()) or type(error).__name__
        reply = {"error": shorten(cause, 400)}
    signal.setitimer(signal.ITIMER_REAL, 0)
    job.sendall(json.dumps(reply).encode())


def _try_out(grammar: Grammar, vocabulary: xgrammar.TokenizerInfo) -> None:
    """Do what an engine will, up to the first token."""
    ebnf = grammar.plain or grammar.guarded
    compiler = xgrammar.GrammarCompiler(vocabulary)
    mask = xgrammar.allocate_token_bitmask(1, vocabulary.vocab_size)
    xgrammar.GrammarMatcher(compiler.compile_grammar(ebnf)).fill_next_token_bitmask(mask)
    if not mask.any():
        raise ValueError("no text that this model can write satisfies it")


if __name__ == "__main__":
    main()
