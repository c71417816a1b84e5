"""What an operator might plug into vLLM. These run in its engine's process."""

import json
import os

from vllm.distributed.kv_transfer.kv_connector.v1.decode_bench_connector import DecodeBenchConnector


class EchoConnector(DecodeBenchConnector):
    """Moves no cache. It answers with what reached the scheduler, and notes it in a file."""

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def request_finished(self, request, block_ids):
        seen = {
            "received": request.kv_transfer_params,
            "request_id": request.request_id,
            "session_id": request.session_id,
            "priority": request.priority,
            "extra_args": request.sampling_params.extra_args,
        }
        with open(os.environ["CONNECTOR_LOG"], "a") as log:  # noqa: PTH123
            print(json.dumps(seen), file=log)
        return False, seen if request.kv_transfer_params else None

    request_finished_all_groups = request_finished
