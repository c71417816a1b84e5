"""Finds the pre-tokenizer rule of a GGUF whose rule has a name that endturn does not know."""

import random
from functools import partial

from tokenizers import Tokenizer

from endturn.core.errors import SetupError
from endturn.engines.lifetime import start_step
from endturn.engines.llamacpp.process import LlamaServer
from endturn.model.checkpoint import Checkpoint
from endturn.model.gguf import Gguf, framing, splitting_rules

# The rules differ in how they treat digits, case, contractions, marks and runs of whitespace.
_HARD_PIECES = (
    *("1", "23", "4567", "1000000", "½", "'s", "'LL", "'t", "camelCase", "HTTPServer", "e\u0301"),
    *(" ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", ".", ",", "/", "(", "_", "$", "`", "+="),
    *("é", "你好", "\uff0c", "こんにちは", "안녕", "नमस्ते", "Привет", "\N{FOX FACE}"),
)
_SAMPLES, _PIECES_PER_SAMPLE = 16, 500


async def settle_splitting(checkpoint: Checkpoint, program: str) -> None:
    """Give the checkpoint's tokenizer a rule that yields llama.cpp's own ids, or stop the start."""
    model = checkpoint.gguf
    assert model is not None
    if not model.is_byte_level or model.splitting in splitting_rules():
        return
    tokenizer = checkpoint.tokenizer.backend_tokenizer
    texts = await start_step(partial(_sample_texts, tokenizer))
    try:
        server = await LlamaServer.start(partial(_command_line, program, model))
    except SetupError as error:
        raise SetupError(
            f"{error} If it does not know the pre-tokenizer {model.splitting!r}, "
            "upgrade it, or name the original checkpoint with --tokenizer."
        ) from None
    try:
        expected = [await server.tokenize(text) for text in texts]
        frame = await server.tokenize("", add_special=True)
    finally:
        await server.aclose()

    adds_bos = frame[:1] == [model.of_vocabulary("bos_token_id")]
    tokenizer.post_processor = framing(model, bos_by_default=adds_bos)
    await start_step(partial(_choose_rule, tokenizer, model, texts, expected))


def _choose_rule(
    tokenizer: Tokenizer, model: Gguf, texts: list[str], expected: list[list[int]]
) -> None:
    for whole_words in (False, True):
        tokenizer.model.ignore_merges = whole_words
        for rule in dict.fromkeys(splitting_rules().values()):
            tokenizer.pre_tokenizer = rule
            found = (tokenizer.encode(text, add_special_tokens=False).ids for text in texts)
            if all(ours == theirs for ours, theirs in zip(found, expected, strict=True)):
                return
    raise SetupError(
        f"No rule that endturn knows splits text as the GGUF's pre-tokenizer {model.splitting!r} "
        "does, so prompts would get the wrong tokens. "
        "Name the original checkpoint with --tokenizer."
    )


def _sample_texts(tokenizer: Tokenizer) -> list[str]:
    """Mix hard pieces with the vocabulary's own tokens, whose merges show where a split falls."""
    rng, size = random.Random(0), tokenizer.get_vocab_size()
    added = tokenizer.get_added_tokens_decoder()

    def piece() -> str:
        if rng.random() < 0.5 or (token_id := rng.randrange(size)) in added:
            return rng.choice(_HARD_PIECES)
        return str(tokenizer.decode([token_id])).replace("\N{REPLACEMENT CHARACTER}", "")

    return ["".join(piece() for _ in range(_PIECES_PER_SAMPLE)) for _ in range(_SAMPLES)]


def _command_line(program: str, model: Gguf, port: int) -> list[str]:
    """Build the command for a server that only tokenizes, and so has no `_vocab_override`.

    It keeps the weights off the GPU and does not repack them, so it starts quickly.
    """
    return [
        *(program, "--model", str(model.path), "--host", "127.0.0.1", "--port", str(port)),
        *("--ctx-size", "256", "--parallel", "1", "--device", "none", "--no-repack", "--no-warmup"),
        *("--chat-template", "chatml", "--no-jinja", "--no-webui", "--no-slots", "--offline"),
        *("--log-verbosity", "1"),
    ]
