"""What `endturn bench` sends, and when."""

import re

from tests.client.bench.recorder import Recorder, bench, write_config, write_rows
from tests.support.server import endturn
from tests.support.shared import SHARED, needs_shared

SAMPLING = {
    "temperature": 0,
    "seed": 7,
    "top_k": -1,
    "top_p": 0.9,
    "min_p": 0.1,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.5,
    "frequency_penalty": -0.5,
    "skip_special_tokens": False,
    "ignore_eos": True,
    "stop": ["."],
}
STREAMED = {"model": "mock", "stream": True, "stream_options": {"include_usage": True}}


def test_sampling_fields_reach_chat_and_token_id_completions_alike(recorder, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", {"q": "Hi", "s": "Be brief", "input_tokens": [1, 2]})
    own = {"max_new_tokens": 9, "min_new_tokens": 2, "extra_body": {"priority": 3}}
    configs = [
        write_config(
            tmp_path / f"{api}.yaml",
            recorder.url,
            model_params=SAMPLING | own | {"chat_template_kwargs": {"think": False}},
            datasets=[{"path": rows, "parser": parser}],
            endpoint_config={"api_type": api},
        )
        for api, parser in [("openai", {"prompt": "q", "system": "s"}), ("openai_completions", {})]
    ]
    result, _ = bench(tmp_path, *configs)

    fields = STREAMED | SAMPLING | {"max_tokens": 9, "min_tokens": 2, "priority": 3}
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    assert recorder.paths == ["/v1/chat/completions", "/v1/completions"]
    assert recorder.bodies == [
        fields | {"messages": messages, "chat_template_kwargs": {"think": False}},
        fields | {"prompt": [1, 2]},
    ]
    assert "chat_template_kwargs is ignored" in result.stderr


def test_a_row_overrides_its_data_set_which_overrides_model_params(recorder, tmp_path):
    rows = [{"prompt": "a", "n": 3, "stop": "x", "length": 5}, {"prompt": "b", "temperature": 2}]
    table = tmp_path / "rows.csv"
    table.write_text("prompt, n, stop, length\nc, 2.0, \"['x', 'y']\", 6\nd, , [END],\n")
    common = {"parser": {"max_tokens": "length"}, "generation_config_override": {"stop": ["set"]}}
    paths = [write_rows(tmp_path / "rows.jsonl", *rows), str(table)]
    config = write_config(
        tmp_path / "c.yaml",
        recorder.url,
        model_params={"stop": ["top"], "max_new_tokens": 9},
        datasets=[{"path": path, **common} for path in paths],
    )
    result, [run] = bench(tmp_path, config)

    sent = {
        body["messages"][0]["content"]: (body.get("n"), body["stop"], body["max_tokens"])
        for body in recorder.bodies
    }
    assert sent == {
        "a": (3, ["x"], 5),
        "b": (None, ["set"], 9),
        "c": (2, ["x", "y"], 6),
        "d": (None, ["[END]"], 9),
    }
    assert run["summary"]["finish_reasons"] == {"stop": 7}
    assert re.search(r"column 'temperature' .* is not sent", result.stderr)


def test_a_spreadsheets_csv_is_read(recorder, tmp_path):
    table = tmp_path / "rows.csv"
    table.write_bytes('\ufeffMy prompts;\r\n Question ;n\r\n"Où, et\nquand?";2\r\n;\r\n'.encode())
    bench(tmp_path, "--url", recorder.url, "--dataset", table, "--column", "question")
    [body] = recorder.bodies
    assert (body["messages"][0]["content"], body["n"]) == ("Où, et\nquand?", 2)


def test_generated_prompts_have_the_length_asked_for_and_never_repeat(recorder, tmp_path):
    flags = "--api completions --prompt-tokens 20 --requests 5 --concurrency 1,2 --warmup 2"
    _, runs = bench(tmp_path, "--url", recorder.url, *flags.split(), "--param", "top_p=0.5")
    prompts = {tuple(body["prompt"]) for body in recorder.bodies}
    assert (len(prompts), set(map(len, prompts))) == (14, {20})
    assert {body["top_p"] for body in recorder.bodies} == {0.5}
    assert [(run["name"], len(run["requests"])) for run in runs] == [
        ("concurrency 1", 5),
        ("concurrency 2", 5),
    ]


def test_a_second_command_sends_the_same_prompts_only_if_given_the_seed(recorder, tmp_path):
    flags = "--url", recorder.url, "--requests", 1
    _, [run] = bench(tmp_path, *flags)
    bench(tmp_path, *flags)
    bench(tmp_path, *flags, "--seed", run["setup"]["prompt_seed"])
    first, second, seeded = recorder.bodies
    assert first == seeded != second


def test_offline_opens_every_request_at_once(recorder, tmp_path):
    recorder.hold_until(300)
    _, [run] = bench(tmp_path, "--url", recorder.url, "--requests", 300)
    assert (recorder.most_open, run["summary"]["succeeded"]) == (300, 300)


def test_concurrency_keeps_that_many_requests_open(recorder, tmp_path):
    recorder.hold_until(4)
    bench(tmp_path, "--url", recorder.url, "--concurrency", 4, "--requests", 20)
    assert (recorder.most_open, len(recorder.bodies)) == (4, 20)


def test_poisson_arrivals_keep_to_their_schedule_and_a_late_client_is_reported(recorder, tmp_path):
    recorder.hold_until(200)  # Arrivals must not wait for replies.
    flags = "--rate 1000000 --requests 200 --prompt-tokens 5000"  # No client is this fast.
    result, [run] = bench(tmp_path, "--url", recorder.url, *flags.split())
    last = run["requests"][-1]
    assert 0.15 < last["start_ms"] < 0.25  # Drawn from the seed, not read from a clock.
    assert last["latency_ms"] >= last["ttft_ms"] > last["lag_ms"] > 0
    assert "fell behind" in result.stdout


def test_endpoints_take_turns(recorder, tmp_path):
    with Recorder() as other:
        urls = "--url", f"{recorder.url}/v1/", "--url", f"{other.url}/v1/chat/completions"
        bench(tmp_path, *urls, "--requests", 6)
    assert recorder.paths == other.paths == ["/v1/chat/completions"] * 3


def test_the_configs_that_init_writes_run_without_a_notice(recorder, tmp_path):
    paths = [tmp_path / f"{kind}.yaml" for kind in ("offline", "online", "concurrency")]
    for path in paths:
        assert endturn("bench", "--init", path.stem, path).returncode == 0
    _, runs = bench(tmp_path, *paths, "--url", recorder.url, "--requests", 1, "--warmup", 0)
    assert [(run["setup"]["load"], run["notices"]) for run in runs] == [
        ("max_throughput", []),
        ("poisson", []),
        ("concurrency", []),
    ]
    assert "exists" in endturn("bench", "--init", "online", paths[0]).stderr


@needs_shared
def test_mlcommons_templates_run_and_what_is_ignored_is_named(recorder, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", {"text_input": "Hi"})
    paths = []
    for template in sorted(SHARED.glob("mlcommons/*.yaml")):
        filled = re.sub("<MODEL_NAME.*?>", "mock", template.read_text())
        filled = re.sub("<DATASET_PATH.*?>", rows, filled)
        paths.append(tmp_path / template.name)
        paths[-1].write_text(filled.replace("http://localhost:8000", recorder.url))
    result, runs = bench(tmp_path, *paths, "--requests", 1)

    loads = [(run["setup"]["load"], run["setup"]["streaming"]) for run in runs]
    assert loads[::2] == loads[1::2]
    assert loads[::2] == [("concurrency", True), ("max_throughput", False), ("poisson", True)]
    for key in "settings.client", "settings.drain", "datasets[1]", "use_legacy_loadgen_qps_metrics":
        assert f"{key} is " in result.stderr
