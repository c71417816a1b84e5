"""Two named keys, and requests under each."""

KEYS = ("--named-api-key", "alice=alice-secret", "--named-api-key", "bob=bob-secret")
ALICE, BOB = ({"Authorization": f"Bearer {name}-secret"} for name in ("alice", "bob"))
CHAT = "/v1/chat/completions"


def ask(server, key, messages, path=CHAT, **fields):
    reply = server.http.post(path, json={"messages": messages, **fields}, headers=key)
    assert reply.status_code == 200, reply.text
    assert "x-endturn-ignored" not in reply.headers
    return reply.json()
