"""Serve a speech model, such as Whisper."""

import asyncio
import itertools
import math
import zlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from endturn.backends.base import Backend, Transcribes
from endturn.backends.recording import Samples, is_steady, length_of, read_windows
from endturn.core.concurrency import gather, in_thread
from endturn.core.errors import RequestError, did_you_mean, shorten
from endturn.core.metering import TOKENS_PER_AUDIO_SECOND, current_meter
from endturn.core.objections import Objections
from endturn.core.params import PARAM_INFO, GenerationParams
from endturn.core.request import Segment, Speech, Transcript
from endturn.engines.base import Clip, Delta, EngineRequest, Score, SpeechEngine
from endturn.engines.mailbox import Mailbox
from endturn.generation.run import beams
from endturn.model.checkpoint import Checkpoint
from endturn.model.heads import Transcriber
from endturn.model.tokenizer.codec import Codec

_WINDOWS_AT_ONCE = 8
_SECONDS_PER_TIMESTAMP = 0.02
# From Whisper's paper: text that compresses this well is a loop, and is retried at these
# temperatures.
_LOOP_RATIO, _RETRY_TEMPERATURES = 2.4, (0.2, 0.4, 0.6, 0.8, 1.0)
# Also from the paper: text below this logprob is made up, if silence is also this likely.
_UNLIKELY, _NO_SPEECH = -1, 0.6
# For noise, Whisper may write a few likely words. They are dropped if silence is this likely.
_FEW_TOKENS, _SURELY_NO_SPEECH = 12, 0.8
# A window decides the language if it is this sure. Noise and half a word stay well below.
_SURE_LANGUAGE = 0.5


class _Guess(NamedTuple):
    """What the model's first token says about a window."""

    language: str
    language_prob: float
    no_speech_prob: float


@dataclass(slots=True)
class _Window:
    samples: Samples
    start: float
    seconds: float
    is_steady: bool
    guess: _Guess | None = None
    written: int = 0
    """The number of tokens in the decoding that was kept."""
    is_cut: bool = False


class _Listening(NamedTuple):
    """An engine with one window of sound, in the form that beam search takes."""

    engine: SpeechEngine
    samples: Samples

    async def start(self, sequence: EngineRequest) -> Mailbox:
        ids, scores = zip(*await self.engine.transcribe(Clip(self.samples, sequence)), strict=True)
        stream = Mailbox()
        stream.put(Delta(list(ids), "length", list(scores)))
        return stream


class SpeechBackend(Backend, Transcribes):
    """Cuts a recording into windows, and transcribes a few of them at a time."""

    task = "transcribe"
    engine: SpeechEngine
    context_length: int

    def __init__(self, checkpoint: Checkpoint, engine: SpeechEngine, max_seconds: float) -> None:
        assert isinstance(checkpoint.head, Transcriber)
        self.engine = engine
        self.checkpoint = checkpoint
        self.context_length = engine.capabilities.context_length
        self._model = checkpoint.head
        self._max_seconds = max_seconds
        self._codec = Codec(checkpoint)

    async def transcribe(
        self,
        speech: Speech,
        objections: Objections,
        on_text: Callable[[str, Transcript], Awaitable[None]],
    ) -> Transcript:
        speech = replace(speech, params=self._supported(speech.params, objections))
        transcript = Transcript([])
        language = self._language(speech)
        earlier = await asyncio.to_thread(self._earlier_ids, speech.earlier_text)
        windows = self._windows(speech.file)
        # vLLM counts the text prompt once, and each frame of the spectrogram as a token.
        text_tokens = len(earlier) + len(self._opening(speech, language or "en"))
        seconds = await in_thread(length_of, speech.file, self._max_seconds)
        if meter := current_meter.get():
            await meter.admit(text_tokens + round(seconds * TOKENS_PER_AUDIO_SECOND))
        while some := await asyncio.to_thread(list, itertools.islice(windows, _WINDOWS_AT_ONCE)):
            transcript.duration = some[-1].start + some[-1].seconds
            frames = math.ceil(round(transcript.duration * TOKENS_PER_AUDIO_SECOND, 2))
            transcript.prompt_tokens = text_tokens + frames
            # The model would make up words for steady sound, so those windows are skipped.
            if not (audible := [window for window in some if not window.is_steady]):
                continue
            likeliest = language or await self._detect_language(audible)
            prompt = [*earlier, *self._opening(speech, likeliest)]
            heard = await gather(self._transcribe_window(each, prompt, speech) for each in audible)
            for window, segments in zip(audible, heard, strict=True):
                transcript.segments += segments
                transcript.completion_tokens += window.written
                transcript.is_cut |= window.is_cut
                await on_text("".join(segment.text for segment in segments), transcript)
            if transcript.segments:  # Until there is text, the language is a guess about noise.
                language = likeliest
        spoken = "en" if speech.task == "translate" else language or "en"
        transcript.language = LANGUAGES.get(spoken, spoken)
        return transcript

    def _supported(self, params: GenerationParams, objections: Objections) -> GenerationParams:
        """Object to the parameters that this engine cannot apply, and return the others."""
        reason = f"the {self.engine.name} engine cannot apply it to this model."
        lacking = [name for name, info in PARAM_INFO.items() if info.by == "engine"]
        lacking = [name for name in lacking if name not in self.engine.capabilities.params]
        if params.vllm_xargs and "vllm_xargs" in lacking:
            objections.reject_if_strict("vllm_xargs", reason)  # No plugin is there to read it.
            params = params.model_copy(update={"vllm_xargs": {}})
        return objections.strip(params, lacking, reason)

    def _windows(self, file: bytes) -> Iterator[_Window]:
        rate, start = self._model.sample_rate, 0
        for samples in read_windows(file, rate, self._model.window_seconds):
            yield _Window(samples, start / rate, len(samples) / rate, is_steady(samples, rate))
            start += len(samples)

    def _language(self, speech: Speech) -> str | None:
        """Return the code of the request's language, or None if it must be detected."""
        known = self._model.languages or ["en"]
        if speech.task not in (self._model.tasks or ["transcribe"]):
            reason = f"This model cannot {speech.task}."
            raise RequestError(None, reason, code="unsupported_route")
        typed = (speech.language or "").strip().lower()
        if typed in ("", "auto"):
            return None if self._model.languages else "en"
        code = TO_LANGUAGE_CODE.get(typed) or typed.replace("_", "-").partition("-")[0]
        if code not in known:
            hint = did_you_mean(typed, map(LANGUAGES.__getitem__, LANGUAGES.keys() & known))
            reason = f"this model does not know '{shorten(typed)}'. Give a code such as 'en'.{hint}"
            raise RequestError("language", reason)
        return str(code)

    def _earlier_ids(self, text: str) -> list[int]:
        """Tokenize the request's `prompt`, which the model reads as the text before the sound."""
        if not text.strip():
            return []
        limit = self.context_length // 2 - 1
        ids = self._codec.encode_head(self._codec.escape_control_tokens(f" {text.strip()}"), limit)
        if len(ids) > limit:
            reason = f"it has over {limit} tokens, which is all that this model reads. Shorten it."
            raise RequestError("prompt", reason, code="context_length_exceeded")
        return [self._model.earlier_text_id, *(i for i in ids if i < self._model.end_id)]

    def _opening(self, speech: Speech, language: str) -> list[int]:
        """Return the tokens that set the language, the task and whether to give times."""
        model = self._model
        choices = [model.languages[language], model.tasks[speech.task]] if model.languages else []
        return [model.start_id, *choices, model.no_timestamps_id + speech.is_timed]

    async def _detect_language(self, windows: list[_Window]) -> str:
        """Return the language of the first window that leaves little doubt, or the likeliest."""
        guesses = []
        for window in windows:
            guesses.append(await self._guess(window))
            if guesses[-1].language_prob > _SURE_LANGUAGE:
                break
        return max(guesses, key=lambda guess: guess.language_prob).language

    async def _guess(self, window: _Window) -> _Guess:
        if window.guess is None:
            model = self._model
            greedy = GenerationParams(temperature=0)
            first = EngineRequest([model.start_id], greedy, 1, frozenset(), logprobs=20)
            [(_, score)] = await self.engine.transcribe(Clip(window.samples, first))
            probs = {token_id: math.exp(logprob) for token_id, logprob in score.top}
            languages = {code: probs[i] for code, i in model.languages.items() if i in probs}
            language = max(languages, key=languages.__getitem__, default="en")
            no_speech = probs.get(model.no_timestamps_id - 1, 0)
            window.guess = _Guess(language, languages.get(language, 0), no_speech)
        return window.guess

    async def _transcribe_window(
        self, window: _Window, prompt: list[int], speech: Speech
    ) -> list[Segment]:
        params = speech.params
        # A text that may not end is bound to loop, so it is not retried.
        retries = () if params.temperature or params.ignore_eos else _RETRY_TEMPERATURES
        for temperature in (params.temperature, *retries):
            ids, scores = zip(*await self._decode(window, prompt, params, temperature), strict=True)
            window.written = len(ids)
            window.is_cut = params.ignore_eos or ids[-1] != self._model.end_id
            text = self._text(list(ids)).encode()
            if (ratio := len(text) / len(zlib.compress(text))) <= _LOOP_RATIO:
                break
            if (await self._guess(window)).no_speech_prob > _NO_SPEECH:
                return []  # The model loops on noise, for which a retry would invent other words.
        if not any(character.isalnum() for character in text.decode()):
            return []  # Punctuation alone is what the model writes for a buzz.
        logprob = fmean(score.logprob for score in scores)
        is_unlikely, is_short = logprob < _UNLIKELY, len(ids) <= _FEW_TOKENS
        no_speech = 0.0
        if is_unlikely or is_short or speech.is_timed:  # Asking costs a pass of the encoder.
            no_speech = (await self._guess(window)).no_speech_prob
        if (is_unlikely and no_speech > _NO_SPEECH) or (is_short and no_speech > _SURELY_NO_SPEECH):
            return []
        start = window.start
        return [
            Segment(
                round(start * 100),
                round(start + begins, 2),
                round(start + ends, 2),
                self._text(phrase),
                phrase,
                *(temperature, logprob, ratio, no_speech),
            )
            for begins, ends, phrase in self._phrases(list(ids), window.seconds)
        ]

    async def _decode(
        self, window: _Window, prompt: list[int], params: GenerationParams, temperature: float
    ) -> list[tuple[int, Score]]:
        """Decode a window once. As in Whisper's paper, a retry samples instead of using beams."""
        model, room = self._model, self.context_length - len(prompt)
        # A retry is seeded, so that temperature 0 gives one answer.
        seed = params.seed if params.temperature else params.seed or 0
        sequence = EngineRequest(
            prompt,
            params.model_copy(update={"temperature": temperature}),
            min(params.max_tokens or room, room),
            frozenset() if params.ignore_eos else frozenset({model.end_id}),
            seed and seed % 2**63,
            dict.fromkeys(model.suppressed | {model.no_timestamps_id}, -math.inf),
            logprobs=0,
        )
        if temperature or params.beam_width == 1:
            return await self.engine.transcribe(Clip(window.samples, sequence))
        listening = _Listening(self.engine, window.samples)
        [best] = await beams.search(listening, sequence, lambda _: False)
        return list(zip(best.token_ids, best.scores or (), strict=True))

    def _phrases(self, ids: list[int], length: float) -> list[tuple[float, float, list[int]]]:
        """Split the tokens at timestamps into (start, end, ids). Times never run backwards."""
        phrases, now = [], 0.0
        words: list[int] = []
        for token_id in (*ids, math.inf):
            if token_id < self._model.end_id:
                words.append(int(token_id))
            elif (steps := token_id - self._model.no_timestamps_id - 1) >= 0:
                before, now = now, min(max(steps * _SECONDS_PER_TIMESTAMP, now), length)
                if words:
                    phrases.append((before, now, words))
                words = []
        return phrases

    def _text(self, ids: list[int]) -> str:
        return self._codec.decode([i for i in ids if i < self._model.end_id])
