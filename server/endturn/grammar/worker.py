"""The process that converts and tries constraints, so that a slow or crashing one does no harm.

It loads xgrammar and the vocabulary once, then forks a child for each socket that the server
passes it. The parent never compiles anything, so it always notices when the server exits.
"""

import json
import os
import random
import re
import resource
import signal
import socket
import sys
from dataclasses import dataclass

import numpy as np
import xgrammar
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from endturn.core.errors import RequestError, shorten
from endturn.grammar import automaton, ebnf
from endturn.grammar.constraint import Grammar
from endturn.grammar.convert import split_long_choices, to_ebnf
from endturn.grammar.cost import too_slow_reason
from endturn.grammar.matcher import Matcher
from endturn.grammar.special_tokens import SpecialTokens, guard

_MAX_MEMORY = 4 << 30
_TRIAL_TOKENS = 128
_NATIVE_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?")


@dataclass(frozen=True, slots=True)
class _Trial:
    """Converts a constraint to a grammar, and checks that its masks are quick enough."""

    vocabulary: xgrammar.TokenizerInfo
    special: SpecialTokens
    ms_per_token: float

    def grammar_for(self, kind: str, value: object) -> Grammar:
        text = to_ebnf(kind, value, self.vocabulary)
        grammar = self._finished(text)
        if self._is_quick(grammar):
            return grammar
        # An automaton has no literals, so it could not name a special token.
        if grammar.plain and (states := automaton.determinize(ebnf.parse(text), "root")):
            rules = ebnf.unparse(automaton.as_rules(states))
            grammar = self._finished(str(xgrammar.Grammar.from_ebnf(rules)))
            if self._is_quick(grammar):
                return grammar
        raise ValueError(too_slow_reason(self.ms_per_token))

    def _finished(self, text: str) -> Grammar:
        both = guard(text, self.special)
        plain = both.plain and split_long_choices(both.plain)
        return Grammar(split_long_choices(both.guarded), plain, self.ms_per_token)

    def _is_quick(self, grammar: Grammar) -> bool:
        """Compile and follow the grammar as an engine will, choosing tokens at random."""
        compiler = xgrammar.GrammarCompiler(self.vocabulary)
        matcher = Matcher(grammar, compiler.compile_grammar(grammar.plain or grammar.guarded), ())
        choose = random.Random(0).choice
        for step in range(_TRIAL_TOKENS):
            try:
                allowed = np.flatnonzero(matcher.mask(self.vocabulary.vocab_size))
            except RequestError:
                return False
            if not len(allowed) and not step:
                raise ValueError("no text that this model can write satisfies it")
            if not len(allowed) or not matcher.accept(int(allowed[choose(range(len(allowed)))])):
                break
            matcher.restart_if_ended()
        return True


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    # systemd and Slurm signal every process, and requests that are draining may need the worker.
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signum, signal.SIG_IGN)
    settings = json.load(sys.stdin.buffer)
    tokenizer = Tokenizer.from_str(settings["tokenizer"])
    vocabulary = xgrammar.TokenizerInfo.from_huggingface(
        PreTrainedTokenizerFast(tokenizer_object=tokenizer),
        vocab_size=settings["vocab_size"],
        stop_token_ids=[settings["eos_token_id"]],
    )
    added = tokenizer.get_added_tokens_decoder()
    special = SpecialTokens(vocabulary, {i for i, token in added.items() if token.special})
    trial = _Trial(vocabulary, special, settings["ms_per_token"])
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the children.
    try:
        control.sendall(b"!")
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            with socket.socket(fileno=descriptors[0]) as job:
                if os.fork() == 0:
                    try:
                        control.close()
                        _serve(job, trial)
                    finally:
                        os._exit(0)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


def _serve(job: socket.socket, trial: _Trial) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))
    job.setblocking(True)
    job.sendall(b"%d\n" % os.getpid())  # The server kills this id to cancel the job.
    try:
        kind, value = json.load(job.makefile("rb"))
        grammar = trial.grammar_for(kind, value)
        reply = {"guarded": grammar.guarded, "plain": grammar.plain}
    except KeyError as error:
        reply = {"error": f"it lacks {error}"}
    except Exception as error:  # xgrammar raises many types.
        cause = " ".join(_NATIVE_PREFIX.sub("", str(error)).split()) or type(error).__name__
        reply = {"error": shorten(cause, 400)}
    job.sendall(json.dumps(reply).encode() + b"\n")


if __name__ == "__main__":
    main()
