"""The choice of a data-parallel rank, on token ids alone. `test_ranks.py` runs it in a server."""

import random
from collections import Counter

import pytest

from endturn.core.request import NO_ROUTING, Routing
from endturn.engines.vllm.balancer import MAX_FOLLOWERS, Balancer, RankTable

SEEDS = range(8)


class Group:
    """Two front ends on one table. Either may take a request."""

    def __init__(self, ranks, seed=0):
        table = RankTable(ranks, 2)
        self.random = random.Random(seed)
        self._front_ends = [Balancer(table, i) for i in range(2)]

    def words(self, least, most=0):
        return self.random.choices(range(50_000), k=self.random.randint(least, most or least))

    def send(self, ids, routing=NO_ROUTING, **facts):
        return self.random.choice(self._front_ends).choose(ids, routing, **facts)

    def occupy(self, rank, sequences=1):
        self.random.choice(self._front_ends).count(rank, sequences)
        return rank


def spread(ranks, count):
    """Return how many more the fullest of `count` ranks got than the emptiest."""
    got = Counter(ranks)
    return max(got.values()) - min(got[rank] for rank in range(count))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("routing", [NO_ROUTING, Routing(cache_key="everyone's")])
def test_conversations_spread_and_then_stay_whatever_they_share(seed, routing):
    group = Group(ranks := 2 + seed, seed)
    system = group.words(0, 3000)
    chats = [system + group.words(3, 100) for _ in range(6 * ranks)]
    homes = [group.send(chat, routing, is_opening=True) for chat in chats]
    assert spread(homes, ranks) <= 2
    for _ in range(200):
        i = group.random.randrange(len(chats))
        chats[i] += group.words(1, 300)
        assert group.send(chats[i], routing) == homes[i]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("is_chat", [True, False])
def test_callers_with_one_opening_spread_and_each_stays_with_its_own_history(seed, is_chat):
    group = Group(4, seed)
    opening = group.words(20, 3000)
    assert spread([group.send(opening, is_opening=is_chat) for _ in range(24)], 4) <= 2
    chats = [opening + group.words(20, 100) for _ in range(24)]
    homes = [group.send(chat) for chat in chats]
    assert spread(homes, 4) <= 2
    assert [group.send(chat + group.words(50)) for chat in reversed(chats)] == homes[::-1]


@pytest.mark.parametrize("routing", [NO_ROUTING, Routing(cache_key="k"), Routing(session_id="s")])
def test_a_burst_of_one_prompt_fills_the_ranks_evenly(routing):
    group = Group(8)
    prompt = group.words(2000)
    ranks = [group.occupy(group.send(prompt, routing, is_opening=True)) for _ in range(32)]
    assert spread(ranks, 8) <= 2


def test_a_long_conversation_does_not_keep_new_ones_off_its_rank():
    group, chat = Group(2), []
    for _ in range(100):
        chat += group.words(40)
        assert group.send(chat) == 0
    assert spread([group.send(group.words(40), is_opening=True) for _ in range(8)], 2) == 0


@pytest.mark.parametrize("seed", SEEDS)
def test_a_conversation_stays_when_its_end_is_rewritten_or_sent_again(seed):
    group = Group(4, seed)
    home = group.send(chat := group.words(500), is_opening=True)
    for _ in range(20):
        chat = chat[: -group.random.randrange(1, 100)] + group.words(200, 400)
        assert group.send(chat) == group.send(chat) == home


def test_history_in_one_growing_message_settles_on_a_rank():
    group, ranks = Group(4), []
    notes, ending = group.words(500), group.words(60)
    for _ in range(10):
        notes += group.words(100)
        ranks.append(group.send(notes + ending, is_opening=True))
    assert len(set(ranks[1:])) == 1


@pytest.mark.parametrize("field", ["session_id", "agent_ids", "cache_key"])
def test_an_id_tells_apart_callers_whose_openings_are_the_same(field):
    group = Group(4)
    opening, callers = group.words(500), [Routing(**{field: f"id{i}"}) for i in range(12)]
    homes = {caller: group.send(opening, caller, is_opening=True) for caller in callers}
    assert spread(homes.values(), 4) == 0
    group.random.shuffle(callers)
    alike = opening + group.words(30)  # Their answers begin with the same words.
    assert {caller: group.send(alike + group.words(50), caller) for caller in callers} == homes


def test_a_session_gathers_any_number_of_prompts_and_a_cache_key_a_few():
    def ranks(routing):
        group = Group(4)
        return [group.send(group.words(50), routing, is_opening=True) for _ in range(12)]

    assert ranks(Routing(session_id="s")) == [0] * 12
    assert ranks(Routing(cache_key="k"))[: MAX_FOLLOWERS + 2] == [0] * (MAX_FOLLOWERS + 1) + [1]


@pytest.mark.parametrize(
    "other",
    [
        {"routing": Routing(session_id="s", cache_scope="theirs")},
        {"routing": Routing(session_id="s"), "namespace": ("salt", None)},
        {"routing": Routing(session_id="s"), "namespace": ("", "adapter")},
        {"images": [(3, "another image")]},
    ],
)
def test_prompts_that_cannot_share_a_cache_do_not_follow_each_other(other):
    group = Group(2)
    prompt = group.words(500)
    assert group.send(prompt, Routing(session_id="s")) == 0
    assert group.send(prompt + group.words(50), **other) == 1
    assert group.send(prompt + group.words(50)) == 0


def test_a_named_rank_wins_and_the_conversation_stays_there():
    group = Group(4)
    chat = group.words(500)
    group.occupy(2, 100)
    assert group.send(chat, Routing(data_parallel_rank=2)) == 2
    group.occupy(2, -100)
    assert group.send(chat + group.words(50)) == 2
    for missing in (-1, 4):
        assert group.occupy(group.send(chat, Routing(data_parallel_rank=missing))) == missing


def test_an_overloaded_rank_gives_up_short_conversations_first_and_they_do_not_return():
    group = Group(2)
    short, long = group.words(1000), group.words(60_000)

    def turns():
        for chat in short, long:
            chat.extend(group.words(50))
        return group.send(short), group.send(long)

    for chat in short, long:
        group.send(chat, Routing(data_parallel_rank=0))
    for more, expected in (4, (0, 0)), (4, (1, 0)), (8, (1, 1)), (-16, (1, 1)):
        group.occupy(0, more)
        assert turns() == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_conversations_that_begin_on_one_rank_even_out_with_few_moves(seed):
    group = Group(4, seed)
    chats = [group.words(200) for _ in range(120)]
    homes = [group.occupy(group.send(chat, Routing(data_parallel_rank=0))) for chat in chats]
    moves = Counter()
    for _ in range(8):
        for i in group.random.sample(range(120), 120):
            group.occupy(homes[i], -1)
            chats[i] += group.words(50)
            rank = group.occupy(group.send(chats[i]))
            moves[i] += rank != homes[i]
            homes[i] = rank
    assert max(moves.values()) == 1
    assert max(Counter(homes).values()) <= 1.3 * 30


def test_on_a_busy_server_questions_about_a_document_share_its_rank():
    group = Group(8)
    for rank in range(8):
        group.occupy(rank, 100)
    ranks = []
    for document in (group.words(2000) for _ in range(32)):
        asked = [document + group.words(30) for _ in range(8)]
        ranks += [group.occupy(group.send(prompt, is_opening=True)) for prompt in asked]
        assert len(set(ranks[-8:])) == 1
    assert spread(ranks, 8) <= 8


def test_conversation_follows_the_load_once_the_caches_are_emptied():
    table = RankTable(2, 2)
    one, other, chat = Balancer(table, 0), Balancer(table, 1), list(range(500))
    home = one.choose(chat, NO_ROUTING, is_opening=True)
    one.count(home, 2)
    assert one.choose([*chat, 1], NO_ROUTING) == home
    other.forget()
    assert one.choose([*chat, 1, 2], NO_ROUTING) != home
