"""Count the prompt tokens that 8 ranks compute for each new one, under each balancer.

Each rank is vLLM's own scheduler and cache manager, with no model. The balancers are vLLM's and
endturn's own code, with a front end for each rank. Time passes in engine steps.
"""

import heapq
import itertools
import json
import random
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
from vllm.engine.arg_utils import EngineArgs
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.engine.core_client import DPLBAsyncMPClient
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from endturn.core.request import Routing
from endturn.engines.vllm.balancer import Balancer, RankTable
from tests.support.models import VOCAB_SIZE, write_tiny

RANKS, AGENTS, BLOCK, CONTEXT = 8, 32, 16, 131_072
SYSTEM_TOKENS, TOKENS_IN, TOKENS_OUT = 8000, 870, 250
# Between its turns, an agent runs a tool for this many steps on average.
PAUSE = 100
# vLLM's coordinator publishes each rank's load every 100 ms, which is about this many steps.
STEPS_PER_REPORT = 5


class Load(NamedTuple):
    conversations: int = AGENTS
    turns: tuple[int, int] = (24, 24)
    cache_tokens: int = 400_000
    """The size of each rank's cache."""
    are_alike: bool = False
    """Whether all conversations have the same first message and `prompt_cache_key`."""


LOADS = {
    "32 conversations of 24 turns": Load(),
    "the same opening and key": Load(are_alike=True),
    "96 conversations of 2 to 30 turns, small cache": Load(96, (2, 30), 150_000),
}


class Ours:
    def __init__(self):
        table = RankTable(RANKS, RANKS)
        self._front_ends = [Balancer(table, i) for i in range(RANKS)]

    def start(self, front_end, turn):
        balancer, routing = self._front_ends[front_end], Routing(cache_key=turn.cache_key)
        rank = balancer.choose(turn.prompt, routing, is_opening=turn.is_first)
        balancer.count(rank, 1)
        return rank

    def finish(self, front_end, rank):
        self._front_ends[front_end].count(rank, -1)

    def report(self, schedulers):
        pass


class Stock:
    """Runs vLLM's choice of a rank on the state that its client keeps, without the sockets."""

    def __init__(self):
        self._front_ends = [
            SimpleNamespace(
                client_count=RANKS,
                core_engines=range(RANKS),
                eng_start_index=i,
                engine_inflight=Counter(),
                reqs_in_flight={},
                streaming_reqs=set(),
            )
            for i in range(RANKS)
        ]

    def start(self, front_end, turn):
        request = SimpleNamespace(
            request_id=turn.id, resumable=False, data_parallel_rank=None, pooling_params=None
        )
        return DPLBAsyncMPClient.get_core_engine_for_request(self._front_ends[front_end], request)

    def finish(self, front_end, rank):
        self._front_ends[front_end].engine_inflight[rank] -= 1

    def report(self, schedulers):
        loads = [(*s.get_request_counts()[::-1], s.get_kv_cache_usage()) for s in schedulers]
        for client in self._front_ends:
            client.lb_engines = [list(load) for load in loads]


class Turn(NamedTuple):
    id: str
    prompt: list[int]
    new_tokens: int
    reply: list[int]
    is_first: bool
    cache_key: str
    front_end: int
    pause: int


def words(rng, count):
    return rng.choices(range(VOCAB_SIZE), k=count)


def turns_of(load, number):
    """Yield one conversation's turns, which are the same under each balancer."""
    rng = random.Random(number)
    history = words(random.Random("system"), SYSTEM_TOKENS)
    for i in range(rng.randint(*load.turns)):
        is_common = load.are_alike and i == 0
        source = random.Random("task") if is_common else rng
        message = words(source, round(TOKENS_IN * source.uniform(0.2, 1.8)))
        # What the conversations have in common is new only in the first of them.
        new = 0 if is_common and number else len(message)
        new += SYSTEM_TOKENS if i == number == 0 else 0
        prompt, reply = history + message, words(rng, round(TOKENS_OUT * rng.uniform(0.2, 1.8)))
        key, pause = "shared" if load.are_alike else "", round(rng.expovariate(1 / PAUSE))
        yield Turn(f"{number}-{i}", prompt, new, reply, i == 0, key, rng.randrange(RANKS), pause)
        history = prompt + reply


def new_scheduler(config, cache_tokens):
    config.cache_config.num_gpu_blocks = blocks = cache_tokens // BLOCK
    spec = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=64, dtype=torch.float32)
    group = KVCacheGroup.from_layers({"layer": FullAttentionManager.layer_config(spec)})
    cache = KVCacheConfig(blocks, [], [group], hash_block_size=BLOCK)
    cache.cache_hit_alignment_tokens = BLOCK
    return Scheduler(config, cache, StructuredOutputManager(config), BLOCK)


def step(scheduler, running):
    """Run one step, in which the replies stand in for a model. Return its tokens and outputs."""
    plan = scheduler.schedule()
    ids, sampled = list(plan.num_scheduled_tokens), []
    for request in map(scheduler.requests.get, ids):
        is_prefilled = request.num_computed_tokens >= request.num_tokens
        turn, _ = running[request.request_id]
        sampled.append([turn.reply[request.num_output_tokens]] if is_prefilled else [])
    result = ModelRunnerOutput(req_ids=ids, sampled_token_ids=sampled)
    batches = scheduler.update_from_output(plan, result).values()
    return plan.total_num_scheduled_tokens, [each for batch in batches for each in batch.outputs]


def simulate(config, load, balancer):
    schedulers = [new_scheduler(config, load.cache_tokens) for _ in range(RANKS)]
    hasher = get_request_block_hasher(BLOCK, sha256)
    unbegun = (turns_of(load, number) for number in range(load.conversations))
    due, running, work, new, decoded = [], {}, [0] * RANKS, 0, 0

    def go_on(conversation, now):
        """Queue a conversation's next turn. An agent that has none begins another conversation."""
        if turn := next(conversation, None) or next(conversation := next(unbegun, iter(())), None):
            heapq.heappush(due, (now + turn.pause, turn, conversation))

    for _ in range(AGENTS):
        go_on(next(unbegun), 0)
    for now in itertools.takewhile(lambda _: due or running, itertools.count()):
        if now % STEPS_PER_REPORT == 0:
            balancer.report(schedulers)
        while due and due[0][0] <= now:
            _, turn, conversation = heapq.heappop(due)
            running[turn.id] = turn, conversation
            new, decoded = new + turn.new_tokens, decoded + len(turn.reply) - 1
            params = SamplingParams(max_tokens=len(turn.reply), ignore_eos=True)
            request = Request(turn.id, turn.prompt, params, None, block_hasher=hasher)
            schedulers[balancer.start(turn.front_end, turn)].add_request(request)
        for rank, scheduler in enumerate(schedulers):
            tokens, outputs = step(scheduler, running) if scheduler.has_requests() else (0, ())
            work[rank] += tokens
            for output in outputs:
                if output.finished:
                    turn, conversation = running.pop(output.request_id)
                    balancer.finish(turn.front_end, rank)
                    go_on(conversation, now)
    return {
        "computed_for_each_new": round((sum(work) - decoded) / new, 2),
        "busiest_over_mean": round(max(work) * RANKS / sum(work), 2),
    }


def main():
    init_none_hash(sha256)
    with tempfile.TemporaryDirectory() as folder:
        config = EngineArgs(
            model=str(write_tiny(Path(folder), max_position_embeddings=CONTEXT)),
            skip_tokenizer_init=True,
            enforce_eager=True,
            async_scheduling=False,
            enable_prefix_caching=True,
            max_num_batched_tokens=8192,
        ).create_engine_config()
        for title, load in LOADS.items():
            for name, balancer in ("endturn", Ours), ("vLLM", Stock):
                figures = simulate(config, load, balancer())
                print(json.dumps({"measure": title, "server": name, **figures}), flush=True)


if __name__ == "__main__":
    main()
