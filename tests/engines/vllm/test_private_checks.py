"""The checks that decide whether a module may use the installed vLLM's private parts."""

import importlib
import pkgutil

import pytest

vllm = pytest.importorskip("vllm")

from endturn.engines.vllm import private  # noqa: E402


def load_afresh(name):
    return private.load.__wrapped__(name, "it is left out")


@pytest.mark.parametrize("name", [each.name for each in pkgutil.iter_modules(private.__path__)])
def test_module_fits_the_installed_vllm(name):
    importlib.import_module(f"{private.__name__}.{name}").check()


@pytest.mark.parametrize("release", ["0.34.0", "0.36.1", "0.36.1.dev7+g1a2b3c4", "0.37.0", "dev"])
def test_untested_release_goes_without_the_fast_path(release, monkeypatch, caplog):
    monkeypatch.setattr(vllm, "__version__", release)
    assert load_afresh("fast_path") is None
    [told] = [record.getMessage() for record in caplog.records if record.name == private.__name__]
    assert told.endswith(f"not on vLLM {release.partition('+')[0]}, so it is left out.")


def test_any_build_of_a_tested_release_has_the_fast_path(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.36.0+cu129")
    assert load_afresh("fast_path") is not None


def test_new_optional_parameter_is_a_change(monkeypatch, caplog):
    from vllm.v1.engine.output_processor import OutputProcessor

    def process_outputs(
        self, engine_core_outputs, engine_core_timestamp=None, iteration_stats=None, order=None
    ):
        pass

    monkeypatch.setattr(OutputProcessor, "process_outputs", process_outputs)
    assert load_afresh("fast_path") is None
    assert "process_outputs also takes order" in caplog.text
