"""Images on models whose chat template has no form for them, and which template is taken."""

import json
import shutil

import pytest
from huggingface_hub import snapshot_download

from endturn.launch.checkpoint import open_checkpoint
from endturn.launch.options import ModelOptions
from endturn.model.tokenizer.codec import Codec
from tests.generation.prepare.chatting import Chatter, calls, result, says, tool
from tests.support.images import VISION, about, data_url, png
from tests.support.models import SMOL, copy_smol, edit_json
from tests.support.server import BOTH_ENGINES, Server, refusal

# SmolVLM's own format, from a template that raises on a list of parts.
STRINGS_ONLY = (
    "<|im_start|>{% for m in messages %}"
    "{{ m.role | capitalize + ': ' + m.content + '<end_of_utterance>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
WITH_TOOLS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{{ m.role + ': ' + m.content }}{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %};"
    "{% endfor %}"
)
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


def user(*parts):
    return says("user", [p if p is IMAGE else {"type": "text", "text": p} for p in parts])


def numbered(modality, number):
    return f"<|{modality}_{number}|>"


def vision_files(folder, *left_out):
    source = snapshot_download(VISION, ignore_patterns=["onnx/*"])
    return shutil.copytree(source, folder, ignore=shutil.ignore_patterns("onnx", *left_out))


@pytest.mark.slow
@pytest.mark.parametrize("engine", BOTH_ENGINES)
def test_model_sees_images_though_its_template_takes_only_strings(tmp_path, engine):
    folder = vision_files(tmp_path / "model", "chat_template.*")
    edit_json(folder / "tokenizer_config.json", chat_template=STRINGS_ONLY)
    edit_json(
        folder / "preprocessor_config.json", do_image_splitting=False, size={"longest_edge": 512}
    )
    flags = ["--max-model-len", 1024, *["--skip-mm-profiling"] * (engine == "vllm")]
    red, blue = data_url(png("red")), data_url(png("blue"))
    with Server(folder, *flags, engine=engine) as server:
        replies = [server.chat(about(url), max_tokens=8).choices[0] for url in (red, blue)]
        body = {"messages": about(red, blue, red, text="<image>"), "return_token_strs": True}
        tokens = server.http.post("/tokenize", json=body).json()["token_strs"]
        explained = server.http.post("/v1/chat/completions/explain", json={"messages": about(red)})
        cut = server.post_chat(messages=about(red), truncate_prompt_tokens=4)
    assert [reply.message.content.strip(" .").lower() for reply in replies] == ["red", "blue"]
    assert tokens.count("<image>") == 3 * 64
    assert [each["rule"] for each in explained.json()["adaptations"]] == ["images_as_text"]
    assert refusal(cut)[0] == 400


@pytest.mark.parametrize(
    ("parts", "interleaves", "text"),
    [
        ((IMAGE, "What?"), False, "<|image_1|>\nWhat?"),
        (("What?", IMAGE, IMAGE), False, "<|image_1|>\n<|image_2|>\nWhat?"),
        (("What?", IMAGE), True, "What?\n<|image_1|>"),
        (("A:", IMAGE, "B:", IMAGE), False, "A:\n<|image_1|>\nB:\n<|image_2|>"),
        ((IMAGE,), False, "<|image_1|>"),
    ],
)
def test_images_go_first_unless_their_places_matter(parts, interleaves, text):
    chatter = Chatter(WITH_TOOLS, placeholder=numbered, interleaves=interleaves)
    assert chatter.prompt(user(*parts)) == f"user: {text};"


def test_images_are_numbered_through_the_chat_and_its_tool_results():
    chat = [user(IMAGE, "a"), calls("c"), result("c", [IMAGE]), says("assistant", "b"), user(IMAGE)]
    prompt = Chatter(WITH_TOOLS, placeholder=numbered).prompt(*chat)
    assert [prompt.split(numbered("image", n))[0][-6:] for n in (1, 2, 3)] == [
        "user: ",
        "tool: ",
        "user: ",
    ]


def test_model_that_inserts_its_own_images_gets_the_text_alone():
    chatter = Chatter(WITH_TOOLS, placeholder=lambda *_: "")
    assert chatter.prompt(user(IMAGE, "What?")) == "user: What?;"


@pytest.mark.parametrize(
    ("for_an_image", "prompt"), [("[own]", "[own]What?"), ("", "<|image_1|>\nWhat?")]
)
def test_template_of_parts_places_the_image_if_it_can(for_an_image, prompt):
    source = (
        "{% for m in messages %}{% for p in m.content %}"
        f"{{{{ p.text if p.type == 'text' else '{for_an_image}' }}}}{{% endfor %}}{{% endfor %}}"
    )
    assert Chatter(source, placeholder=numbered).prompt(user(IMAGE, "What?")) == prompt


def test_placeholder_that_is_no_token_is_found_by_its_ids_and_only_where_the_image_is():
    """Otherwise vLLM encodes the prompt again, or puts the image where the caller spelt it."""
    codec = Codec(open_checkpoint(ModelOptions(SMOL)))
    chatter = Chatter(WITH_TOOLS, placeholder=lambda *_: "<image>")
    spelt = "a\n<image>\n<|im_end|>"
    prompt = chatter.prompt(says("system", spelt), user(IMAGE, "What?"))
    ids, own = codec.encode_all(prompt, add_special_tokens=False), codec.encode("<image>")
    [at] = [i for i in range(len(ids)) if ids[i : i + len(own)] == own]
    assert codec.decode(ids[:at]) == f"system: {spelt};user: "
    assert codec.decode(ids[at:]) == "<image>\nWhat?;"
    assert not codec.special_ids & set(ids)


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_processors_template_outranks_the_tokenizers_except_for_tools(tmp_path, file):
    folder = vision_files(tmp_path / "model", "*.safetensors")
    theirs = json.loads((folder / "chat_template.json").read_text())
    edit_json(folder / "chat_template.json", chat_template="an older one")
    edit_json(folder / file, **theirs)
    edit_json(folder / "tokenizer_config.json", chat_template=WITH_TOOLS)
    template = open_checkpoint(ModelOptions(str(folder))).template
    chatter = Chatter(template, placeholder=numbered)
    question = user(IMAGE, "What?")
    assert "User:<image>What?" in chatter.prompt(question)
    assert chatter.prompt(question, tools=[tool()]).endswith("]user: <|image_1|>\nWhat?;")
    assert chatter.prompt(question, calls("c"), result("c", "Blue")).endswith("tool: Blue;")


def test_text_model_keeps_its_template_beside_a_leftover_one(tmp_path):
    folder = copy_smol(tmp_path, weights=False)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": STRINGS_ONLY}))
    template = open_checkpoint(ModelOptions(str(folder))).template
    assert Chatter(template).prompt(says("user", "Hi")).endswith("<|im_start|>assistant\n")


@pytest.mark.slow
def test_checkpoint_without_a_template_gets_vllms(tmp_path):
    folder = copy_smol(tmp_path, weights=False)
    edit_json(folder / "tokenizer_config.json", chat_template=None)

    def template(model_type, engine="vllm"):
        edit_json(folder / "config.json", model_type=model_type)
        return open_checkpoint(ModelOptions(str(folder), engine)).template

    assert template("llama") is template("paligemma", "transformers") is None
    for model_type, placeholder, ending in [
        ("paligemma", "", "What?"),
        ("deepseek_ocr", "<image>", "<image>\nWhat?"),
        ("deepseek_vl_v2", "<image>", "<|User|>: <image>\nWhat?\n\n<|Assistant|>: "),
        ("minicpmv", "<image>", "<image>\nWhat?<|im_end|>\n<|im_start|>assistant\n"),
    ]:
        chatter = Chatter(template(model_type), placeholder=lambda *_, text=placeholder: text)
        assert chatter.prompt(user(IMAGE, "What?")).endswith(ending)
