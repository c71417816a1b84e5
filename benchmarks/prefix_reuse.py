"""Count the real chat templates on which a turn's prompt still starts as the last one did.

Prompts are rendered and replies are parsed in this process, with no server and no weights. Beside
each count stands that of the template alone, given the same chat as `vllm serve` passes it on.
"""

import json
import re
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from endturn.core.chunk import Chunk, Usage
from endturn.core.errors import RequestError
from endturn.core.objections import Objections
from endturn.dialects.chat.body import ChatBody
from endturn.dialects.messages.body import MessagesBody
from endturn.dialects.responses.body import ResponsesBody
from endturn.dialects.validation import validate
from endturn.generation.decode.chunk_parser import ChunkParser
from endturn.generation.prepare.chats import ChatRenderer
from endturn.model.checkpoint import load_checkpoint
from endturn.model.files import Source
from endturn.model.formats.reading.reply_markers import marker_tokens
from endturn.model.tokenizer.codec import Codec
from tests.support.shared import NO_SHARED, SHARED, materialize

OPENING = [{"role": "system", "content": "Take care."}, {"role": "user", "content": "Make a note."}]
_TYPES = {str: "string", int: "integer", bool: "boolean", dict: "object", list: "array"}


def schema_of(value):
    schema = {"type": _TYPES[type(value)], "description": "A value."}
    if isinstance(value, dict):
        members = {name: schema_of(each) for name, each in value.items()}
        return schema | {"properties": members, "required": list(value)}
    return schema | ({"items": schema_of(value[0])} if isinstance(value, list) else {})


def function(name, arguments):
    return {"name": name, "description": "A tool.", "parameters": schema_of(arguments)}


CLOCK = function("get_time", {"city": "Bern"})
WEATHER = function("get_weather", {"city": "Bern"})


def step(number):
    """Return a past call and its result, as chat messages."""
    made = {"name": WEATHER["name"], "arguments": '{"city": "Bern"}'}
    call = {"id": f"past0000{number}", "type": "function", "function": made}
    turn = {"role": "assistant", "content": "", "reasoning": "Hm.", "tool_calls": [call]}
    return [turn, {"role": "tool", "tool_call_id": call["id"], "content": "Done."}]


class Model:
    """One template, and a reply with calls as its model would write it."""

    def __init__(self, case, folder):
        self.reply = json.loads((case / "case.json").read_bytes())["outputs"].get("calls")
        self.checkpoint = checkpoint = load_checkpoint(Source(str(materialize(case, folder))))
        self.codec = Codec(checkpoint)
        self.chats = ChatRenderer(self.codec, checkpoint.template, checkpoint.format, {})

    def body(self, messages, **fields):
        called = [function(**call) for call in self.reply["calls"]]
        tools = [{"type": "function", "function": each} for each in (*called, WEATHER)]
        return {"messages": messages, "tools": tools, **self.reply.get("request", {}), **fields}

    def chat(self, body, dialect=ChatBody):
        objections = Objections("auto")
        chat = validate(dialect, body, objections).to_chat(objections)
        return self.chats.settle_tools(chat, objections, can_bar=True)

    def endturn(self, body, dialect=ChatBody):
        try:
            return self.chats.render(self.chat(body, dialect), Objections("auto"))
        except RequestError:
            return None

    def alone(self, body):
        messages = json.loads(json.dumps(body["messages"]))
        for message in messages:
            if "reasoning" in message:
                message["reasoning_content"] = message["reasoning"]
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        options = {"add_generation_prompt": True, **body.get("chat_template_kwargs", {})}
        # With a comment added, the template is compiled anew, and so has transformers' own clock.
        options["chat_template"] = "{# alone #}" + self.checkpoint.template.tool_source
        try:
            return self.checkpoint.tokenizer.apply_chat_template(
                messages, tools=body["tools"], tokenize=False, **options
            )
        except Exception:  # A template is a program, and may refuse the chat in any way.
            return None

    def read(self, body):
        """Return the reply's text without its end token, and the messages that a client adds."""
        added, format = self.checkpoint.tokenizer.get_added_vocab(), self.checkpoint.format
        text = self.codec.decode(self.codec.encode(self.reply["text"])[:-1])
        tokens = marker_tokens(format, added, self.codec.special_texts)
        parser = ChunkParser(format, self.endturn(body), self.chat(body).tools, tokens, Usage())
        chunk = Chunk(0, "", [], "stop")
        pieces = re.split(f"({'|'.join(map(re.escape, added))})", text)
        content = "".join(parser.read_token(chunk, piece) for piece in pieces)
        turn = {"role": "assistant", "content": content + parser.finish(chunk, "")}
        turn |= {"reasoning": chunk.reasoning} if chunk.reasoning else {}
        turn["tool_calls"], results = [], []
        for id, name, arguments in ((c.id, c.name, c.arguments) for c in chunk.tool_calls):
            made = {"name": name, "arguments": arguments}
            turn["tool_calls"].append({"id": id, "type": "function", "function": made})
            results.append({"role": "tool", "tool_call_id": id, "content": "Done."})
        return text, [turn, *results]


def is_kept(before, plain, changed):
    """Whether an event costs no more of the earlier prompt than the same step does without it."""
    if None in (before, plain, changed):
        return False
    pairs = enumerate(zip(before, plain, strict=False))
    shared = next((i for i, (old, new) in pairs if old != new), len(before))
    return changed.startswith(before[:shared])


def chat_events(model, render):
    before = [*OPENING, *step(1)]
    after = [*before, *step(2)]
    allowed = {"tools": [{"type": "function", "function": WEATHER}]}
    changes = {
        'tool_choice: "none"': model.body(after, tool_choice="none"),
        "A system message in a tool loop": model.body([*after, OPENING[0]]),
    }
    if render == model.endturn:  # vLLM's chat API does not have it.
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
        changes["allowed_tools"] = model.body(after, tool_choice=choice)
    for name, body in changes.items():
        yield name, is_kept(*map(render, (model.body(before), model.body(after), body)))
    first = render(model.body(OPENING))
    time.sleep(model.checkpoint.template.reads_clock)
    yield "A second later", first is not None and first == render(model.body(OPENING))


def search_events(model):
    def in_messages(*results):
        turns = OPENING[1:]
        for i, content in enumerate(results):
            use = {"type": "tool_use", "id": f"past0000{i}", "name": WEATHER["name"], "input": {}}
            result = {"type": "tool_result", "tool_use_id": use["id"], "content": content}
            turns += {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}
        tools = [
            {
                "name": each["name"],
                "input_schema": each["parameters"],
                "defer_loading": each is CLOCK,
            }
            for each in (WEATHER, CLOCK)
        ]
        return model.endturn({"messages": turns, "tools": tools}, MessagesBody)

    def in_responses(*results):
        items = OPENING[1:]
        for i, found in enumerate(results):
            search = {"type": "tool_search_call", "call_id": f"past0000{i}", "arguments": {}}
            items += (
                search,
                {"type": "tool_search_output", "call_id": f"past0000{i}", "tools": found},
            )
        tools = [{"type": "tool_search", "execution": "client"}]
        return model.endturn({"input": items, "tools": tools}, ResponsesBody)

    for api, render, nothing, found in (
        ("Messages", in_messages, "None.", {"type": "tool_reference", "tool_name": CLOCK["name"]}),
        ("Responses", in_responses, [], {"type": "function", **CLOCK}),
    ):
        prompts = render(nothing), render(nothing, nothing), render(nothing, [found])
        yield f"A tool found by search, in {api}", is_kept(*prompts)


def measure(model):
    """Yield each check, who rendered it and whether the prefix was kept."""
    text, added = model.read(model.body(OPENING))
    prompts = [model.endturn(model.body(chat)) for chat in (OPENING, OPENING + added)]
    if prompts[1] is None:  # The template has no form for past calls.
        return
    prunes = added[0].get("reasoning", "") not in prompts[1]
    for who, render in (("endturn", model.endturn), ("template alone", model.alone)):
        yield from ((name, who, kept) for name, kept in chat_events(model, render))
        if not prunes:
            first, second = (render(model.body(chat)) for chat in (OPENING, OPENING + added))
            kept = bool(first and second and second.startswith(first + text))
            yield "A reply with calls, sent back", who, kept
    yield from ((name, "endturn", kept) for name, kept in search_events(model))


def main():
    if not (cases := sorted(file.parent for file in SHARED.glob("*templates/*/case.json"))):
        print(f"Skipped: {NO_SHARED}, and the templates are there.")
        return
    verdicts = defaultdict(lambda: defaultdict(dict))
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            model = Model(case, Path(folder))
            is_read = model.reply and model.checkpoint.format.tools
            for check, who, kept in measure(model) if is_read else ():
                verdicts[check][who][case.name] = kept
    for check, columns in verdicts.items():
        counts = {who: f"{sum(each.values())} of {len(each)}" for who, each in columns.items()}
        lost = [name for name, kept in columns["endturn"].items() if not kept]
        print(json.dumps({"check": check, **counts, "endturn loses": lost}))


if __name__ == "__main__":
    main()
