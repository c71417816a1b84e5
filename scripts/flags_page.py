"""Write docs/reference/flags.md from the declarations of the options."""

from pathlib import Path

from endturn.cli.config.commands import BatchOptions
from endturn.cli.config.flags import SERVE_OPTIONS, by_subject, shown_default
from endturn.core.options import ENGINES, LOCAL_ENGINES, declared, flag_of
from endturn.launch.options import MODEL_OPTIONS

PAGE = Path(__file__).parents[1] / "docs/reference/flags.md"
INTRODUCTION = """\
# Flags

<!-- scripts/flags_page.py writes this page. To change it, edit the option's declaration. -->

These are the flags of `endturn serve`. `endturn batch` takes them too, along with
[its own](#batch), and `endturn inspect` takes those for the [checkpoint](#checkpoint). Any other
flag goes to the engine, as vLLM's `--tensor-parallel-size` does.

| Where | How an option is written |
|---|---|
| Command line | `--max-model-len 8k` |
| Variable | `ENDTURN_MAX_MODEL_LEN=8k` |
| `--config` file | `max-model-len: 8k` |
| Python, for a model's options | `endturn.Model(name, max_model_len="8k")` |

A flag overrides a variable, which overrides the file. A flag with no value is off unless its
default says `on`, and `--no-` before its name turns it off. In a count `N`, `8k` is 8,000 and `8K`
is 8,192, and likewise with `m`, `M`, `g` and `G`. A `TIME` is in seconds, or is written as `15m`,
`12h` or `30d`.

**Scope** matters on a server with [several models](../guides/models.md):

| Scope | Set outside any model's entry, it applies to | A model's entry can set it |
|---|---|---|
| server | The whole server | No |
| every model | Each model that can use it and does not set its own | Yes |
| one model | The first model | Yes |

**Engines** lists the engines that can apply a flag. `local` stands for vllm, transformers and
llamacpp. A flag for one model, on an engine that cannot apply it, stops the start.

**Reload** says what a [reload](../guides/operations.md#change-the-config-without-a-restart)
does with a new value. With `at once` it is put in force, with `model` the models that it reaches
are replaced, and with `no` it needs a restart.
"""


def on_reload(name, option):
    if name in MODEL_OPTIONS or name == "also":
        return "model"
    return "at once" if option.reloads else "no"


def row(name, option):
    value = option.type.metavar + " ..." * (option.type.nargs == "+")
    flags = ", ".join(f"`{flag}`" for flag in (f"{flag_of(name)} {value}".strip(), *option.aliases))
    engines = ", ".join(option.engines).replace(", ".join(LOCAL_ENGINES), "local")
    default = shown_default(option)
    notes = " It can be repeated." * option.type.repeats
    if option.tasks:
        notes += f" For models that {' or '.join(option.tasks)}."
    return [
        flags,
        default and f"`{default}`",
        option.scope,
        "all" if option.engines == ENGINES else engines,
        on_reload(name, option),
        option.help + notes,
    ]


def table(options):
    header = ["Flag", "Default", "Scope", "Engines", "Reload", "Meaning"]
    rows = [header, ["---"] * len(header), *(row(*each) for each in options.items())]
    escaped = [[cell.replace("|", r"\|") for cell in cells] for cells in rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in escaped)


def page():
    subjects = by_subject(SERVE_OPTIONS | declared(BatchOptions))
    sections = [f"## {t[0].upper()}{t[1:]}\n\n{table(each)}" for t, each in subjects.items()]
    return "\n".join([INTRODUCTION, *sections])


if __name__ == "__main__":
    PAGE.write_text(page())
