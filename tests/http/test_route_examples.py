"""The examples in `/openapi.json`. `test_pages.py` tries them on every kind of model."""

import pytest

from endturn.http.routes.table import DIALECTS


@pytest.mark.slow
def test_every_json_route_has_a_short_example_and_a_chat_model_answers_its_own(transformers_server):
    http, answered = transformers_server.http, set()
    for path, operations in http.get("/openapi.json").json()["paths"].items():
        body = operations.get("post", {}).get("requestBody", {"content": {}})
        if not (content := body["content"].get("application/json")):
            continue
        if "examples" not in content:
            assert 0 < len(content["example"]) <= 3
            assert path == "/v1/batches" or "No model" in body["description"]
            continue
        example = content["examples"][transformers_server.model]["value"]
        reply = http.post(path, json=example, headers={"X-Endturn-On-Unsupported": "error"})
        assert (reply.status_code, len(example) <= 3) == (200, True), reply.text
        answered.add(path)
    assert answered >= {*DIALECTS, "/v1/messages/count_tokens", "/tokenize", "/detokenize"}
