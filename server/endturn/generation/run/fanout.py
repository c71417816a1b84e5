"""Run one prompt as several sequences, for `n`, `best_of` and beam search, on any engine."""

from functools import partial

from endturn.core.chunk import Chunk, join_chunks
from endturn.core.concurrency import gather, yield_to_loop
from endturn.core.reply import Reply, Sink
from endturn.engines.base import DeltaStream, EngineRequest
from endturn.generation.decode.choice import ChoiceContext, ChoiceDecoder
from endturn.generation.prepare.engine_requests import for_choice
from endturn.generation.run import beams
from endturn.generation.run.correction import CallGrammars, CorrectingChoice
from endturn.generation.run.pacing import Starter, paced
from endturn.generation.run.reasoning_budget import ReasoningLimit

_Choice = ChoiceDecoder | CorrectingChoice


async def fan_out(
    engine: Starter,
    sequence: EngineRequest,
    context: ChoiceContext,
    reply: Reply,
    first_index: int,
    limit: ReasoningLimit | None,
    corrections: CallGrammars | None,
) -> None:
    """Start the prompt's choices, which take the reply's indices from `first_index` on."""
    params = sequence.params
    if params.searches_beams:
        reply.add(partial(_beam_search, paced(engine), sequence, context, first_index))
        return
    running: list[tuple[_Choice, DeltaStream]] = []
    for i in range(params.best_of or params.n):
        await yield_to_loop()
        own = for_choice(sequence, i)
        reply.own(stream := await paced(limit or engine).start(own))
        decoder = ChoiceDecoder(context, first_index + i, counts_prompt=i == 0)
        correcting = corrections and CorrectingChoice(
            decoder, own, engine, limit, corrections, reply
        )
        running.append((correcting or decoder, stream))
    if len(running) > params.n:
        reply.add(partial(_best_of, running, params.n, first_index))
    else:
        for choice, stream in running:
            reply.add(partial(choice.run, stream))


async def _best_of(
    running: list[tuple[_Choice, DeltaStream]], count: int, first_index: int, sink: Sink
) -> None:
    async def finish(choice: _Choice, stream: DeltaStream) -> tuple[float, Chunk]:
        chunks: list[Chunk] = []
        await choice.run(stream, chunks.append)
        whole = join_chunks(chunks)
        return choice.total_logprob / max(len(whole.token_ids), 1), whole

    rated = await gather(finish(*pair) for pair in running)
    rated.sort(key=lambda pair: pair[0], reverse=True)
    for index, (_, whole) in enumerate(rated[:count], start=first_index):
        whole.index = index
        sink(whole)


async def _beam_search(
    engine: Starter, sequence: EngineRequest, context: ChoiceContext, first_index: int, sink: Sink
) -> None:
    params = sequence.params
    # No token is shorter than a byte, so this many cover any stop string that just completed.
    reach = max((len(stop.encode()) for stop in context.stop_strings), default=0) + 1

    def has_stop_string(ids: list[int]) -> bool:
        if not context.stop_strings:
            return False
        skip = params.skip_special_tokens
        before, after = (
            context.codec.decode(tail, skip_special_tokens=skip)
            for tail in (ids[-reach:-1], ids[-reach:])
        )
        return any(after.count(stop) > before.count(stop) for stop in context.stop_strings)

    for i, delta in enumerate(await beams.search(engine, sequence, has_stop_string)):
        sink(ChoiceDecoder(context, first_index + i, counts_prompt=i == 0).take(delta))
