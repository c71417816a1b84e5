"""Read a Responses input as a chat."""

from endturn.core.conversation import Content, Message, PastCall, join_parts
from endturn.core.errors import shorten
from endturn.core.objections import Objections, unsupported_error
from endturn.dialects.chat.messages import known_role
from endturn.dialects.responses import items
from endturn.dialects.responses.toolbox import INPUT, SEARCH, Address, Toolbox
from endturn.dialects.responses.tools import OtherKind

# Codex replays these from a session begun elsewhere. The answers after them say what they found.
_HOSTED_CALLS = ("web_search_call", "image_generation_call")
_SHELL = Address("function", "local_shell")
_SUMMARY_REQUEST = (
    "This conversation is about to be replaced by your summary of it. Write that summary now: "
    "the task, the rules that you were given, what has been done and learnt, and what remains."
)
_SUMMARY_HEADING = "The conversation so far was replaced by this summary:"


class Transcript:
    """What the items so far add up to: chat messages, tools, and changed settings."""

    def __init__(self, objections: Objections) -> None:
        self.messages: list[Message] = []
        self.toolbox = Toolbox(objections)
        self.effort: str | None = None
        self.format: items.TextFormat | None = None
        self._objections = objections
        self._unfinished: dict[str, PastCall] = {}

    def add(self, item: items.Item, path: str) -> None:
        match item:
            case items.MessageItem():
                self._add_message(item, path)
            case items.CallOutput():
                content = self._content(item.output, f"{path}.output")
                self._add_result(content, item.call_id or item.id or "", path)
            case items.FunctionCall():
                address = Address("function", item.name, item.namespace)
                self._add_call(address, PastCall(item.call_id, "", item.arguments), item, path)
            case items.ReasoningItem():
                self._add_reasoning(item, path)
            case items.CustomCall():
                address = Address("custom", item.name, item.namespace)
                self._add_call(address, PastCall(item.call_id, "", {INPUT: item.input}), item, path)
            case items.SearchCall():
                self._add_call(SEARCH, PastCall(item.call_id, "", item.arguments), item, path)
            case items.ShellCall():
                self._add_call(_SHELL, PastCall(item.call_id, "", item.action), item, path)
            case items.SearchOutput():
                found = tuple(self.toolbox.add(item.tools, f"{path}.tools", found=True))
                names = ", ".join(tool.name for tool in found)
                text = f"These tools can now be called: {names}." if names else "No tool was found."
                self._add_result(text, item.call_id, path)
                self.messages[-1] = self.messages[-1]._replace(found_tools=found)
            case items.AdditionalTools():
                self.toolbox.add(item.tools, f"{path}.tools")
            case items.AgentMessage():
                said = Message("user", self._content(item.content, f"{path}.content"), path)
                heading = f"From {item.author} to {item.recipient}:"
                self.messages.append(said._replace(content=join_parts([heading, *said.parts])))
            case items.ConfigurationUpdate():
                self.effort = item.reasoning.effort or self.effort
                self.format = item.text.format or self.format
            case items.CompactionTrigger():
                self.messages.append(Message("user", _SUMMARY_REQUEST, path))
            case items.Compaction():
                if (summary := item.unpack()) is not None:
                    self.messages.append(Message("user", f"{_SUMMARY_HEADING}\n\n{summary}", path))
                elif item.encrypted_content:
                    reason = "only the service that compacted it can read it."
                    self._objections.reject_unless_warn(path, reason)
            case items.ItemReference():
                raise unsupported_error(path, "it refers to a stored item, and there is no store.")
            case OtherKind():
                reason = f"an item of type '{shorten(item.type)}' cannot be read."
                if item.type in _HOSTED_CALLS:
                    self._objections.reject_if_strict(path, reason)
                else:
                    self._objections.reject_unless_warn(path, reason)

    def clear_old_reasoning(self) -> None:
        """Clear the reasoning that comes before the last user message."""
        messages = self.messages
        last = max((i for i, message in enumerate(messages) if message.role == "user"), default=0)
        messages[:last] = [m._replace(reasoning="") if m.reasoning else m for m in messages[:last]]

    def _turn(self, path: str) -> Message:
        """Return the assistant message to extend. Reasoning, text and calls share one in a chat."""
        if not self.messages or self.messages[-1].role != "assistant":
            self.messages.append(Message("assistant", "", path))
        return self.messages[-1]

    def _add_message(self, item: items.MessageItem, path: str) -> None:
        role = known_role(item.role, path, self._objections)
        message = Message(role, self._content(item.content, f"{path}.content"), path)
        turn = self._turn(path) if role == "assistant" else None
        if turn and not turn.content:
            self.messages[-1] = turn._replace(content=message.content)
        elif turn and turn.tool_calls:  # The calls' results must come right after this message.
            self.messages[-1] = turn._replace(content=join_parts([*turn.parts, *message.parts]))
        else:
            self.messages.append(message)

    def _add_reasoning(self, item: items.ReasoningItem, path: str) -> None:
        text = self._content(item.content or item.summary, path)
        if isinstance(text, str) and text:
            turn = self._turn(path)
            self.messages[-1] = turn._replace(reasoning=turn.reasoning + text)
        if item.encrypted_content and not item.content:
            self._objections.ignore(f"{path}.encrypted_content")

    def _add_call(self, address: Address, call: PastCall, item: items.InputItem, path: str) -> None:
        call = call._replace(name=self.toolbox.name_of(address))
        if item.status == "incomplete":  # The call was never run, unless a result for it follows.
            self._unfinished[call.id] = call
        else:
            self._extend_turn(call, path)

    def _extend_turn(self, call: PastCall, path: str) -> None:
        turn = self._turn(path)
        self.messages[-1] = turn._replace(tool_calls=(*turn.tool_calls, call))

    def _add_result(self, content: Content, call_id: str, path: str) -> None:
        if call := self._unfinished.pop(call_id, None):
            self._extend_turn(call, path)
        self.messages.append(Message("tool", content, path, tool_call_id=call_id))

    def _content(self, content: items.Parts, path: str) -> Content:
        if isinstance(content, str):
            return content
        objections = self._objections
        return join_parts(p.to_part(f"{path}[{i}]", objections) for i, p in enumerate(content))
