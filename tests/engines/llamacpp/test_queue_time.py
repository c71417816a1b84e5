import json
import re

from tests.support.server import wait_until


def test_the_log_says_how_long_a_request_waited_for_a_slot(llamacpp_server):
    def logged(name, n):
        llamacpp_server.post_chat({"X-Request-Id": name}, n=n, temperature=1).raise_for_status()
        line = wait_until(
            lambda: re.search(rf'{{.*"{name}".*}}', llamacpp_server.log), "it is logged"
        )
        return json.loads(line[0])

    alone, crowd = logged("alone-in-queue", 1), logged("crowd-in-queue", 24)
    assert alone["queue_s"] < alone["first_token_s"]
    assert crowd["first_token_s"] < crowd["queue_s"] < crowd["duration_s"]
