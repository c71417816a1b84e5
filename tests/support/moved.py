"""`endturn serve` on a vLLM that has changed, as a later release might."""

import sys

COMMAND = (sys.executable, "-m", "tests.support.moved")
# Here only the release's number differs, so every check of a name or a signature passes.
UNTESTED = (
    *(sys.executable, "-c"),
    "import vllm; vllm.__version__ = '0.99.0'; from endturn.cli.main import main; exit(main())",
)

if __name__ == "__main__":
    from vllm.v1.engine import utils
    from vllm.v1.metrics.stats import IterationStats

    from endturn.cli.main import main

    update = IterationStats.update_from_output

    def update_from_output(self, output, timestamp, *rest):
        return update(self, output, timestamp, *rest)

    IterationStats.update_from_output = update_from_output
    bind = utils.bind_engine_zmq_listeners
    utils.bind_engine_zmq_listeners = lambda config, *rest, **named: bind(config, *rest, **named)
    sys.exit(main())
