"""A pytest plugin that groups tests by the server they share, and stops the servers left idle."""

import pytest

from tests.support.server import Server

_GROUP_OF_FIXTURE = {
    "vllm_server": "vllm",
    "transformers_server": "main",
    "local_engine": "main",
    "reference": "main",
    "agent_server": "agents",
    "scripted": "agents",
    "guarded": "guarded",
    "granite_server": "granite",
    "granite_vllm_server": "granite",
}
_FOLDERS_WITH_SERVERS = ("tests/engines/llamacpp/", "tests/upstreams/")
_running_servers = []


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a server go to the same worker, so that it starts only once."""
    for item in items:
        file = item.nodeid.partition("::")[0]
        values = getattr(getattr(item, "callspec", None), "params", {})
        uses = {*item.fixturenames, *(v for v in values.values() if isinstance(v, str))}
        if values.get("local_engine") == "vllm":
            uses.add("vllm_server")
        groups = [group for fixture, group in _GROUP_OF_FIXTURE.items() if fixture in uses]
        group = next(iter([*groups, *filter(file.startswith, _FOLDERS_WITH_SERVERS), file]))
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef, request):
    if isinstance(value := (yield), Server) and fixturedef.scope == "session":
        _running_servers.append((fixturedef, request))
    return value


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """Stop the shared servers after a group of slow tests, since the next needs their memory."""
    is_grouped = nextitem and hasattr(item.config, "workerinput")
    if is_grouped and item.get_closest_marker("slow") and _group(item) != _group(nextitem):
        while _running_servers:
            fixturedef, request = _running_servers.pop()
            fixturedef.finish(request)


def _group(item):
    return item.get_closest_marker("xdist_group").args
