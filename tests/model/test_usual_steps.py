"""The shortcuts for a chat's usual steps give what the general rules give."""

import random

from endturn.core.conversation import MediaPart, Message, PastCall
from endturn.model.chat.adapt import tools
from endturn.model.chat.adapt.apply import adapt
from endturn.model.chat.adapt.rules import ChatRule, TemplateRules


def random_chat(rng):
    messages = [Message("user", "Go.")]
    for step in range(rng.randrange(1, 5)):
        ids = [
            rng.choice([f"call_{step}_{i}"] * 8 + ["", "same"])
            for i in range(rng.choice((1, 1, 2)))
        ]
        calls = tuple(PastCall(each, "read", "{}") for each in ids)
        text, reasoning = rng.choice(("", "Next.")), rng.choice(("", "Hmm."))
        messages.append(Message("assistant", text, reasoning=reasoning, tool_calls=calls))
        for each in rng.choice([ids] * 4 + [ids[::-1], ids * 2, [], [""], ["other"]]):
            content = rng.choice(["Done."] * 4 + [["See:", MediaPart("url", "path")]])
            messages.append(Message("tool", content, tool_call_id=each))
        messages += [Message(role, "Well.") for role in ("assistant", "user") if rng.random() < 0.2]
    return [message._replace(path=str(i)) for i, message in enumerate(messages)]


def test_any_chat_is_adapted_alike_under_any_rules(monkeypatch):
    rng = random.Random(0)
    cases = [
        (random_chat(rng), (), TemplateRules(frozenset(rng.sample(list(ChatRule), 4))))
        for _ in range(2000)
    ]
    with_shortcuts = [adapt(*case) for case in cases]
    monkeypatch.setattr(tools, "_is_usual_step", lambda *_: False)
    monkeypatch.setattr(tools, "_have_usable_ids", lambda _: False)
    for case, found in zip(cases, with_shortcuts, strict=True):
        assert found == adapt(*case), case
