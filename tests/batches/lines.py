import json

from tests.support.models import CAT, force

CHAT = "/v1/chat/completions"


def line(custom_id, url=CHAT, **fields):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, **force(CAT)}
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body | fields}


def as_file(lines):
    return "".join(f"{x if isinstance(x, str) else json.dumps(x)}\n" for x in lines).encode()


def parsed(content):
    return [json.loads(each) for each in content.splitlines()]


def answer(result):
    return result["response"]["body"]["choices"][0]["message"]["content"]
