"""Command lines of `vllm serve`, judged beside vLLM's own parser."""

import json
import random
import re
import socket
from pathlib import Path

import pytest

from endturn.cli.config import vllm_flags, vllm_variables
from endturn.cli.config.argv import full_name
from endturn.cli.config.flags import vllm_spellings
from endturn.cli.config.sources import gather_settings
from endturn.cli.main import Parser
from endturn.cli.serve import command as serve
from endturn.core.errors import SetupError
from endturn.launch.options import ModelOptions
from endturn.launch.parsers import check_parser_names
from endturn.launch.vllm import load_parser_plugin
from tests.support.shared import SHARED, needs_shared

vllm = pytest.importorskip("vllm")

MAY_BE_REFUSED = ("--tool-server", "--tool-parser-plugin")
# Given by us to vLLM, or read by us alone.
OURS_BY_VLLMS_NAME = {
    "override_generation_config": "sampling_defaults",
    **{name: name for name in ("port", "max_model_len", "served_model_name", "trust_remote_code")},
    **{name: name for name in ("default_chat_template_kwargs", "disable_fastapi_docs", "revision")},
}


@pytest.fixture(scope="module")
def stock():
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return make_arg_parser(FlexibleArgumentParser())


@pytest.fixture(scope="module")
def ours():
    parser = Parser(allow_abbrev=False)
    serve.add_arguments(parser)
    return parser


def engine_values(flags):
    from endturn.engines.vllm.startup.flags import read_flags

    return read_flags(flags)


@needs_shared
@pytest.mark.slow
def test_every_recipe_is_accepted_and_means_the_same(dry_run, stock, ours, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))
    lines = (SHARED / "vllm-official/commands.jsonl").read_text().splitlines()
    assert len(lines) > 300
    for argv in (json.loads(line)["argv"] for line in lines):
        if refused := [flag for flag in MAY_BE_REFUSED if flag in argv]:
            with pytest.raises(SetupError, match=f"{refused[0]} cannot be honoured: "):
                dry_run(*argv)
        elif "ascend" in argv:  # vLLM itself takes this quantization only with a vendor's plugin.
            with pytest.raises(SetupError, match="nor an installed plugin has 'ascend'"):
                dry_run(*argv)
            assert_same_meaning(argv, stock, ours)
        else:
            assert dry_run(*argv).endswith("The command is accepted.\n"), argv
            assert_same_meaning(argv, stock, ours)


def assert_same_meaning(argv, stock, ours):
    theirs = vars(stock.parse_args(argv))
    given = gather_settings(ours, argv, {})
    assert given["model"] == (theirs["model_tag"] or theirs["model"]), argv
    for name, our_name in OURS_BY_VLLMS_NAME.items():
        assert given.get(our_name, stock.get_default(name)) == theirs[name], argv
    taken = {action.dest for action in ours._actions} | OURS_BY_VLLMS_NAME.keys()
    for name, value in engine_values(given["engine_flags"]).items():
        assert name in taken or value == theirs[name], (name, argv)


SPELLINGS = [
    ["-tp 2", "-tp=2", "--tensor_parallel_size 2", "--tensor-parallel=2"],
    ["-O3", "-O 2", "-O=1", "--optimization-level 0"],
    ["-cc.mode=3", "-cc.mode 0", "--compilation_config.pass_config.fuse_allreduce_rms true"],
    ["--enforce-eager", "--no-enforce-eager", "--enforce_e"],
    ["--no-enable-prefix-caching", "--enable-prefix-c"],
    ["--port 81", "--por=82"],
    ["--max-model-len 8k", "--max_model_l=1.5k", "--max-model-len AUTO", "--max-model-len -1"],
    ["--served-model-name a b --seed 1", "--served-m=a"],
    ["--trust-remote-code", "--no-trust_remote", "--trust-rem"],
    ["--disable-fastapi-docs", "--no-disable-fastapi"],
    ["--revision v1.0", "--revision None", "--revision="],
    ["--hf-token --max-logprobs 3", "--hf-token hf_abc"],
    [
        '--override-generation-config {"top_k":2}',
        "--override_generation_config.top_k 2 --override-generation-config.max_tokens=1K",
        "--override-gen.stop+ a,b --override-gen.stop+=c",
    ],
    ["--default-chat-template-kwargs.enable_thinking false", "--default-chat.a.b_c=x"],
]


def test_any_spelling_with_the_model_anywhere_means_the_same(stock, ours):
    rng = random.Random(0)
    for _ in range(150):
        parts = [rng.choice(forms).split() for forms in rng.sample(SPELLINGS, 5)]
        parts += [rng.choice([["org/M"], ["org/M"], ["--model", "org/M"], ["--model=org/M"]])]
        parts += [['--hf-overrides={"a": 1}']]
        rng.shuffle(parts)
        assert_same_meaning([word for part in parts for word in part], stock, ours)


def test_config_file_of_vllms_means_the_same(stock, ours, tmp_path):
    path = tmp_path / "c.yaml"
    path.write_text(
        "model: org/M\ntensor-parallel: 2\nserved-model: [a, b]\ndisable-log-stats: false\n"
        "enforce-eager: false\nhf-token: true\nignore-patterns: []\n"
        "override-generation-config.top_k: 3\noverride-generation-config.top_p: 0.5\n"
        "speculative-config.num_speculative_tokens: 2\nhf-overrides: {Ab_c: 1}\n"
    )
    assert_same_meaning(["--config", str(path), "-tp", "4"], stock, ours)


def test_every_front_end_flag_is_classified(stock, ours):
    from endturn.engines.vllm.startup.flags import flag_nargs

    theirs = stock._option_string_actions
    shared = vllm_spellings(ours) | {"-asc"}
    assert theirs.keys() - flag_nargs().keys() - shared == set()
    # One of the engine's that we take for ourselves must not count as our own invention.
    assert theirs.keys() & ours._option_string_actions.keys() <= shared
    for flag in theirs.keys() & shared:
        assert (theirs[flag].nargs == 0) == (ours._option_string_actions[flag].nargs == 0), flag


def test_every_prefix_that_vllm_takes_finds_the_same_flag(stock, ours):
    names = [flag for flag in stock._option_string_actions if flag.startswith("--")]
    # On an older release, the flags of the newest one also decide which prefixes are unique.
    rivals = {*names, *vllm_spellings(ours)}
    for flag in names:
        prefixes = (flag[:end] for end in range(3, len(flag) + 1))
        unique = [p for p in prefixes if p == flag or sum(n.startswith(p) for n in rivals) == 1]
        is_ours = flag in ours._option_string_actions
        assert full_name(ours, unique[0]) == (flag if is_ours else unique[0])
        assert ours._option_string_actions.keys().isdisjoint(unique[:-1])


def test_every_variable_of_the_front_end_is_classified():
    """A new one may be a guard, so someone must look at it."""
    root = Path(vllm.__file__).parent
    paths = [*root.glob("entrypoints/**/*.py"), *root.glob("multimodal/media/*.py")]
    paths += [root / "connections.py", root / "sampling_params.py"]
    read = {name for path in paths for name in re.findall(r"envs\.(VLLM_\w+)", path.read_text())}
    known = {*vllm_variables.LIMITS, *vllm_variables.RULES}
    known |= {"VLLM_API_KEY", "VLLM_ENABLE_RESPONSES_API_STORE", "VLLM_SERVER_DEV_MODE"}
    of_what_is_not_served = "AUDIO|VIDEO|MCP|RUST|COHERE|EXPERIMENTAL_PARSER|TOOL_JSON"
    not_guards = "LOG|MEDIA_CACHE|RETRIES|THREAD_COUNT|BATCH_INVARIANT|CPU_KVCACHE"
    rest = {n for n in read - known if not re.search(f"{of_what_is_not_served}|{not_guards}", n)}
    assert rest == set()


def test_docs_name_every_flag_and_variable_that_is_not_honoured():
    from endturn.engines.vllm.startup.flags import REFUSED, UNUSABLE

    page = (Path(__file__).parents[2] / "docs/reference/vllm-compatibility.md").read_text()
    names = [*vllm_flags.RULES, *vllm_variables.RULES, *vllm_variables.LIMITS, *REFUSED, *UNUSABLE]
    assert [name for name in names if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        ("m --enforce-eagre", "Did you mean '--enforce-eager'?"),
        ("m -tp two", "invalid int value"),
        ("m -cc.mode", "-cc.mode needs a value"),
        ("m --max-lo 3", "could be short for any of --max-log-len, --max-logprobs"),
        ("m --enforce-eager n", "'n' belongs to no flag"),
        ("--enforce-eager m -tp 2 n", "The model is given twice"),
        ("--ignore-patterns *.bin org/M", "--ignore-patterns may have taken it"),
        ("m --tool-call-parser hermez", "Did you mean 'hermes'?"),
        ("m --skip-tokenizer-init", "--skip-tokenizer-init cannot be honoured"),
        ("m --enable-prompt-token-ids", "Send ids to /v1/completions"),
        ("m --kv-cache-dtype fp7", "--kv-cache-dtype"),
        ("m --gpu-memory-utilization 1.5", "--gpu-memory-utilization"),
        ("m --quantization awk", "--quantization: neither vLLM nor an installed plugin has 'awk'"),
        ("m --default-mm-loras.image /a", "images would run without their adapter"),
        ("s3://bucket/model", "cannot read a checkpoint from s3:// URLs"),
        ("m -dpm", "endturn listens on one port"),
        ("m --structured-outputs-config.backend guidance", "only the xgrammar backend"),
    ],
)
def test_mistake_is_named(dry_run, argv, words):
    with pytest.raises(SetupError, match=re.escape(words)):
        dry_run(*argv.split())


def test_engine_flag_that_only_vllms_front_end_can_use_is_named(dry_run):
    assert "--enable-sleep-mode reaches the engine, but" in dry_run("m", "--enable-sleep-mode")


def test_reasoning_parser_plugin_makes_its_name_known(tmp_path):
    (tmp_path / "plugin.py").write_text(
        "from vllm.reasoning import ReasoningParserManager as Manager\n"
        "base = Manager.get_reasoning_parser('deepseek_r1')\n"
        "@Manager.register_module('from_plugin')\n"
        "class Parser(base): pass\n"
    )
    options = ModelOptions(
        reasoning_parser="from_plugin", reasoning_parser_plugin=str(tmp_path / "plugin.py")
    )
    with pytest.raises(SetupError, match="'from_plugin' is not known"):
        check_parser_names(options)
    load_parser_plugin(options)
    check_parser_names(options)
