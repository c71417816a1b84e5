"""The logits processor that GPUs use, through vLLM's real loader, base class and wire format.

The CPU build runs the other interface, so here CPU tensors stand where the runner's buffers would.
"""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from endturn.engines.base import Sequence
from endturn.params import GenerationParams

pytest.importorskip("vllm")

from vllm.sampling_params import SamplingParams
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder
from vllm.v1.worker.gpu.sample.logits_processor import interface, loader

from endturn.engines.vllm.config import V2_PROCESSORS
from endturn.engines.vllm.sampling import to_sampling_params

# Slot 0 holds a prompt of two tokens and an answer of three, followed by stale ids.
HISTORY = [[1, 2, 1, 3, 1, 7], [4, 4, 4, 4, 4, 4], [1, 2, 1, 3, 1, 7]]


def params(**fields):
    built = to_sampling_params(Sequence([1], GenerationParams(**fields), 8, frozenset([0])))
    return MsgpackDecoder(SamplingParams).decode(MsgpackEncoder().encode(built))


@pytest.fixture
def processor():
    [kind] = loader._load_v2_logitsprocs_by_fqcns(V2_PROCESSORS)
    states = interface.LogitsProcRequestState(
        device=torch.device("cpu"),
        max_num_reqs=3,
        vocab_size=8,
        all_token_ids=SimpleNamespace(gpu=torch.tensor(HISTORY, dtype=torch.int32)),
        prompt_len=SimpleNamespace(np=np.array([2, 2, 2])),
        prefill_len=None,
        total_len=None,
    )
    return kind(None, states)


def allowed(processor, slots):
    mapping, unused = torch.tensor(slots), torch.zeros(len(slots))
    context = interface.LogitsContext(
        mapping, mapping, mapping.numpy(), unused, unused, unused, np.full(len(slots), 5)
    )
    logits = processor.apply(torch.arange(8.0).repeat(len(slots), 1), context)
    return [row.isfinite().nonzero().flatten().tolist() for row in logits]


def test_each_row_gets_its_own_slots_steps(processor):
    assert processor.add_request(0, params(no_repeat_ngram_size=2))
    assert not processor.add_request(1, params())
    assert processor.add_request(2, params(top_p_decay=0.5))
    assert allowed(processor, [2, 0, 1]) == [[7], [0, 1, 4, 5, 6, 7], list(range(8))]


def test_recycled_slot_forgets_its_last_request(processor):
    processor.add_request(0, params(no_repeat_ngram_size=1))
    processor.add_request(0, params())
    assert allowed(processor, [0]) == [list(range(8))]


def test_request_without_our_fields_carries_nothing_for_the_processor():
    assert params(top_p=0.5, presence_penalty=1).extra_args is None
