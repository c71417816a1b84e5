"""The configs that `--init` writes. They run as they are, against a server on this machine."""

from pathlib import Path

from endturn.errors import SetupError

_LOADS = {
    "offline": "type: max_throughput       # every request at once",
    "online": "type: poisson              # random arrivals, however slow the replies\n"
    "    target_qps: 2",
    "concurrency": "type: concurrency          # each client sends again when its reply ends\n"
    "    target_concurrency: 8",
}
_CONFIG = """\
name: {kind}
type: {mode}

endpoint_config:
  endpoints:                   # several take turns
    - http://localhost:8000
  api_type: openai             # chat; openai_completions sends token ids or plain text
  # api_key: ${{MY_API_KEY}}

model_params:
  # name: my-model             # unset, the only model that the server lists
  streaming: "on"
  max_new_tokens: 128
  # temperature: 0.7           # any sampling parameter goes here
  # ignore_eos: true           # makes every answer max_new_tokens long

datasets:
  - prompt_tokens: 256         # generated prompts. For your own, replace this line with:
  # - path: prompts.jsonl      # or a CSV file
  #   parser:
  #     prompt: question       # the column that holds the prompt

settings:
  load_pattern:
    {load}
  runtime:
    n_samples_to_issue: 100    # or a time instead, as in min_duration_ms: 60s
  warmup:
    enabled: true
    n_requests: 4

# report_dir: reports/{kind}   # unset, a new folder under bench-reports/
"""


def write_starter(kind: str, path: Path) -> None:
    mode = "offline" if kind == "offline" else "online"
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(_CONFIG.format(kind=kind, mode=mode, load=_LOADS[kind]))
    except FileExistsError:
        raise SetupError(f"{path} exists. Remove it, or name another file.") from None
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}.") from None
