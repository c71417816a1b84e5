"""Checkpoints with no tokenizer.json or no Jinja get the prompts that `vllm serve` makes."""

import copy
import os
import random
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from unittest import mock

import pytest

from endturn.core.errors import RequestError, SetupError
from endturn.core.objections import Objections
from endturn.dialects.chat.body import ChatBody
from endturn.dialects.validation import validate
from endturn.generation.decode.logprobs import TokenLabels
from endturn.generation.prepare.chats import ChatRenderer
from endturn.launch.checkpoint import open_checkpoint
from endturn.launch.options import ModelOptions
from endturn.model.tokenizer.codec import Codec
from tests.support import unusual
from tests.support.models import SMOL, edit_json
from tests.support.server import require_vllm

DEEPSEEK = partial(unusual.write_without_template, marks=unusual.DEEPSEEK)
# For each kind: its writer, the mode, and the tokens that end its turns.
KINDS = {
    "tekken": (unusual.write_tekken, "mistral", {"</s>"}),
    "tekken-v13": (partial(unusual.write_tekken, version="v13"), "mistral", {"</s>"}),
    "sentencepiece": (unusual.write_sentencepiece, "mistral", {"</s>"}),
    "own-class": (unusual.write_own_class, "auto", {"[EOS]", "<|im_end|>"}),
    "kimi_k3": (
        partial(unusual.write_own_class, method=unusual.ENCODES_CHATS, template=None),
        "kimi_k3",
        {"[EOS]", "<|im_end|>"},
    ),
    **{
        mode: (DEEPSEEK, mode, {"<eos>", unusual.DEEPSEEK[0]})
        for mode in ("deepseek_v32", "deepseek_v4", "deepseek_v41")
    },
    **{
        mode: (partial(unusual.write_without_template, marks=marks), mode, {"<eos>", marks[0]})
        for mode, marks in (("inkling", unusual.INKLING), ("cohere", unusual.COHERE))
    },
}
WITHOUT_CALLS = ("own-class",)

ASK = {"role": "user", "content": " What's the weather in 北京?\n"}
SAID = {"role": "assistant", "content": "Which day?"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"parameters": SCHEMA, "name": "weather"}},
    {"type": "function", "function": {"name": "now", "description": "Time.", "parameters": SCHEMA}},
]
FUNCTION = {"name": "weather", "arguments": '{"city":"北京"}'}
CALL = {"id": "call_0123456789ab", "type": "function", "function": FUNCTION}
CALLED = [
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "Sunny"},
]


@dataclass
class Opened:
    kind: str
    folder: Path
    mode: str

    def __post_init__(self):
        options = ModelOptions(str(self.folder), tokenizer_mode=self.mode, trust_remote_code=True)
        self.checkpoint = open_checkpoint(options)
        self.codec = Codec(self.checkpoint)

    def ours(self, **body):
        objections = Objections("error")
        [chat] = validate(ChatBody, body, objections).to_request(objections).prompts
        chats = ChatRenderer(self.codec, self.checkpoint.template, self.checkpoint.format, {})
        return self.codec.encode_all(chats.render(chat, objections), add_special_tokens=False)

    @cached_property
    def renderer(self):
        from vllm.config import ModelConfig, VllmConfig
        from vllm.renderers import renderer_from_config

        model = ModelConfig(str(self.folder), tokenizer_mode=self.mode, trust_remote_code=True)
        with mock.patch.dict(os.environ):  # A VllmConfig sets variables that servers would inherit.
            return renderer_from_config(VllmConfig(model_config=model))

    def stock(self, **body):
        """The steps of vLLM's own chat route."""
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.tokenizers import mistral

        request = ChatCompletionRequest(**copy.deepcopy(body))
        if is_mistral := isinstance(self.renderer.tokenizer, mistral.MistralTokenizer):
            mistral.maybe_serialize_tool_calls(request)
            mistral.truncate_tool_call_ids(request)
        tools = request.tools and [tool.model_dump() for tool in request.tools]
        params = self.renderer.resolve_chat_params(
            request.build_chat_params(), template_kwargs={"tools": tools, "tokenize": is_mistral}
        )
        _, [prompt] = self.renderer.render_chat(
            [request.messages],
            params,
            request.build_tok_params(self.renderer.model_config),
        )
        return prompt["prompt_token_ids"]


@pytest.fixture(scope="module")
def open_kind(tmp_path_factory):
    require_vllm()
    opened = {}

    def get(kind):
        if kind == "cohere":
            pytest.importorskip("cohere_melody")
        if kind not in opened:
            write, mode, _ = KINDS[kind]
            opened[kind] = Opened(kind, write(tmp_path_factory.mktemp(kind)), mode)
        return opened[kind]

    return get


@pytest.fixture(params=KINDS)
def model(request, open_kind):
    return open_kind(request.param)


def test_turn_ends_where_the_chat_format_ends_it(model):
    assert {token.text for token in model.checkpoint.end_tokens} == KINDS[model.kind][2]


def test_conversation_has_vllms_ids(model):
    system = {"role": "system", "content": "Be brief."}
    for messages in [ASK], [system, ASK, SAID, ASK]:
        assert model.ours(messages=messages) == model.stock(messages=messages)


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"kimi_k3"}))  # That stand-in drops tools.
def test_tools_and_past_calls_have_vllms_ids(open_kind, kind):
    model = open_kind(kind)
    chats = [[ASK]] if model.kind in WITHOUT_CALLS else [[ASK], [ASK, *CALLED]]
    chats += [[*chat, SAID, ASK] for chat in chats]
    for messages in chats:
        body = {"messages": messages, "tools": TOOLS}
        assert model.ours(**body) == model.stock(**body)


@pytest.mark.parametrize(
    ("kind", "switch"),
    [
        ("deepseek_v32", {"chat_template_kwargs": {"thinking": True}}),
        ("deepseek_v32", {"reasoning_effort": "high"}),
        ("deepseek_v4", {"chat_template_kwargs": {"enable_thinking": False}}),
        ("deepseek_v4", {"chat_template_kwargs": {"drop_thinking": False}}),
        ("deepseek_v4", {"reasoning_effort": "none"}),
        ("deepseek_v41", {"reasoning_effort": "low"}),
        ("inkling", {"reasoning_effort": "low"}),
        ("kimi_k3", {"chat_template_kwargs": {"thinking": False}}),
    ],
)
def test_thinking_switch_has_vllms_effect(open_kind, kind, switch):
    model, messages = open_kind(kind), [ASK, SAID | {"reasoning": "Hm."}, ASK]
    switched = model.ours(messages=messages, **switch)
    assert switched == model.stock(messages=messages, **switch) != model.ours(messages=messages)


def test_past_reasoning_has_vllms_ids(open_kind):
    model, messages = open_kind("tekken-v13"), [ASK, SAID | {"reasoning": "Hm."}, ASK]
    assert model.ours(messages=messages) == model.stock(messages=messages)
    assert model.checkpoint.format.reasoning.open == "[THINK]"


def test_final_message_is_continued_or_the_caller_is_told(open_kind):
    body = {"messages": [ASK, SAID], "continue_final_message": True, "add_generation_prompt": False}
    assert open_kind("tekken").ours(**body) == open_kind("tekken").stock(**body)
    with pytest.raises(RequestError, match="has no continue_final_message"):
        open_kind("deepseek_v4").ours(**body)


def test_what_a_renderer_cannot_take_is_refused(open_kind):
    with pytest.raises(RequestError, match=r"chat_template_kwargs\.tokenize"):
        open_kind("deepseek_v32").ours(messages=[ASK], chat_template_kwargs={"tokenize": True})
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    with pytest.raises(RequestError, match="takes only text"):
        open_kind("tekken").ours(messages=[{"role": "user", "content": [image]}])


def test_message_cannot_spell_a_control_token(model):
    added = model.codec.tokenizer.get_added_tokens_decoder()
    written = [i for i in model.ours(messages=[ASK, SAID, ASK]) if i in added]
    text = " a ".join(added[i].content for i in written)
    ids = model.ours(messages=[ASK, SAID, {"role": "user", "content": text}])
    assert [i for i in ids if i in added] == written
    assert text in model.codec.decode(ids)
    if model.mode == "mistral":  # There vLLM keeps it as text too.
        assert ids == model.stock(messages=[ASK, SAID, {"role": "user", "content": text}])


@pytest.mark.parametrize("kind", ["tekken", "sentencepiece", "own-class"])
def test_converted_tokenizer_agrees_with_its_original(open_kind, kind):
    model, rng = open_kind(kind), random.Random(0)
    pieces = [*"aZ 9\n\t.'你é🦜\u0301ж", "  ", " the", "ing", "'LL", "2024", "\r\n", "tion", "的"]
    for _ in range(300):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 20)))
        ids = model.codec.encode(text, add_special_tokens=True)
        assert ids == model.renderer.tokenizer(text)["input_ids"]
        assert model.codec.decode(ids, skip_special_tokens=True) == text
    labels = TokenLabels(model.checkpoint)
    spelt = [labels.scored(i, None, 0, 0).token.bytes for i in model.codec.encode("a 🦜")]
    assert b"".join(spelt).strip() == "a 🦜".encode()


def test_tokenizer_that_cannot_be_copied_stops_the_start(tmp_path):
    require_vllm()
    lowers = "\n    def prepare_for_tokenization(self, text, **_):\n        return text.lower(), {}"
    folder = unusual.write_own_class(tmp_path, method=lowers)
    with pytest.raises(SetupError, match="the copy differs on the text"):
        open_checkpoint(ModelOptions(str(folder), trust_remote_code=True))


def test_own_class_runs_only_when_trusted(open_kind):
    with pytest.raises(SetupError, match="--trust-remote-code"):
        open_checkpoint(ModelOptions(str(open_kind("own-class").folder)))


@pytest.mark.parametrize(
    ("mode", "reason"),
    [
        ("deepseek_v23", "Did you mean 'deepseek_v"),
        ("mistral", "cannot open .* with --tokenizer-mode mistral"),
        ("inkling", "missing special tokens"),
        ("kimi_k3", "cannot render a chat"),
    ],
)
def test_mode_that_does_not_fit_stops_the_start(open_kind, mode, reason):
    with pytest.raises(SetupError, match=reason):
        open_checkpoint(ModelOptions(str(open_kind("deepseek_v4").folder), tokenizer_mode=mode))


def test_operators_template_replaces_the_renderer(open_kind):
    options = ModelOptions(str(open_kind("tekken").folder), chat_template="{{ bos_token }}mine")
    assert open_checkpoint(options).template.render([ASK]) == "<s>mine"


@pytest.mark.slow  # It needs a fresh process.
def test_ordinary_checkpoints_do_not_import_vllm(tmp_path):
    require_vllm()
    folders = [
        SMOL,
        unusual.write_tekken_beside_json(tmp_path / "both"),
        DEEPSEEK(tmp_path / "base"),
    ]
    script = (
        "import sys; from endturn.launch.checkpoint import ModelOptions, open_checkpoint\n"
        "print(*(open_checkpoint(ModelOptions(n)).end_tokens[0].text for n in sys.argv[1:]))\n"
        "print('vllm' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, *folders], text=True)
    assert printed.split() == ["<|im_end|>", "</s>", "<eos>", "False"]


@pytest.mark.slow  # vLLM inspects each new architecture in a process of its own.
def test_mode_follows_from_the_architecture(open_kind, tmp_path):
    folder = DEEPSEEK(tmp_path)
    (folder / "chat_template.jinja").write_text(unusual.TEMPLATE)
    edit_json(folder / "config.json", architectures=["DeepseekV32ForCausalLM"])
    model = Opened("deepseek_v32", folder, "auto")
    assert model.checkpoint.tokenizer_mode == "deepseek_v32"
    assert model.ours(messages=[ASK]) == open_kind("deepseek_v32").stock(messages=[ASK])
    as_hf = open_checkpoint(ModelOptions(str(folder), tokenizer_mode="hf"))
    assert as_hf.template.source == unusual.TEMPLATE


@pytest.mark.slow
@pytest.mark.parametrize("write", [unusual.write_tekken_beside_json, unusual.write_sentencepiece])
def test_mistrals_own_layout_is_recognised(tmp_path, write):
    require_vllm()
    model = Opened("native", unusual.make_native(write(tmp_path)), "auto")
    assert (model.checkpoint.tokenizer_mode, model.checkpoint.context_length) == ("mistral", 4096)
    assert model.ours(messages=[ASK], tools=TOOLS) == model.stock(messages=[ASK], tools=TOOLS)


@pytest.mark.parametrize(("engine", "mode"), [("vllm", "deepseek_v32"), ("transformers", "hf")])
def test_own_template_yields_to_a_renderer_only_on_vllm(tmp_path, engine, mode):
    require_vllm()
    folder = DEEPSEEK(tmp_path)
    edit_json(folder / "config.json", architectures=["DeepseekV32ForCausalLM"])
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    assert open_checkpoint(ModelOptions(str(folder), engine)).tokenizer_mode == mode
