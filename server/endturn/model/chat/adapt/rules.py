"""The rules that adapt a conversation to a chat template."""

import itertools
from dataclasses import dataclass, replace
from enum import Enum


class ChatRule(Enum):
    """One way to reshape a conversation. Users see its name and its description."""

    DEVELOPER_AS_SYSTEM = "a developer message becomes a system message"
    JOIN_SYSTEM = "the opening system messages become one"
    SYSTEM_AS_USER = "the opening system message is put before the first user message's text"
    LATE_SYSTEM_AS_USER = "a later system message becomes a user message, in its place"
    LATE_SYSTEM_IN_RESULT = "a system message that follows a tool result is quoted at its end"
    SYSTEM_NEEDED = "a chat with tools gets an empty system message, if it opens with none"
    SKIP_EMPTY = "a message with no content is left out"
    MERGE_USERS = "user messages in a row become one"
    MERGE_ASSISTANTS = "assistant messages in a row become one"
    USER_FIRST = "an empty user message goes before an assistant that speaks first"
    USER_NEEDED = "an empty user message is added where there is none"
    ANSWER_RESULTS = "the assistant says 'OK.' between tool results and a user message"
    FILL_RESULTS = "a call that has no result gets one that says so"
    SHORT_IDS = "a call id becomes nine letters and digits"
    NAMED_IDS = "a call id becomes functions.NAME:INDEX"
    ARGUMENTS_AS_TEXT = "a call's arguments go as JSON text"
    NULL_CONTENT = "a message of calls alone has null content"
    BLANK_CONTENT = "a message of calls alone has a space as its content"
    ORDER_CALLS = "parallel calls take the order of their results"
    SPLIT_CALLS = "parallel calls become a turn each"
    TEXT_APART = "text beside a call becomes a message before it"
    OLD_TEXT_APART = "text beside a call becomes a message before it, once an answer follows"
    TEXT_IN_RESULT = "text beside a call is quoted at the start of its result"
    THOUGHT_IN_TEXT = "the reasoning before a call joins the text beside it"
    THOUGHT_AS_PART = "a past turn's reasoning goes as a part of the content"
    EMPTY_THOUGHT = "an assistant message without reasoning gets an empty reasoning field"
    CALLS_AS_TEXT = "past calls are written into the assistant's text"
    RESULTS_AS_USER = "a tool result becomes a user message"
    STRAY_RESULTS_AS_USER = "a tool result that does not follow its call becomes a user message"
    IMAGES_AFTER_RESULTS = "the media of tool results follow them in a user message"
    IMAGES_AS_TEXT = "media become the model's placeholders, in the message's text"
    FILL_SCHEMAS = "a tool's schema gets the usual keys that it lacks, empty"
    OPEN_OBJECTS = "in a tool's schema, an object without additionalProperties gets an empty one"
    DEFAULTS_AS_TEXT = "in a tool's schema, the default of a choice goes as text"
    TYPES_AS_ANY_OF = "in a tool's schema, a list of types becomes anyOf"
    # These two apply to every template.
    FILL_IDS = "a missing or repeated call id is replaced"
    WRAP_ARGUMENTS = "arguments that are not a JSON object go as the text of one argument"

    @property
    def label(self) -> str:
        return self.name.lower()

    __hash__ = object.__hash__  # Enum's hash is slow Python code, called for every message.


CALL_SHAPES = tuple(
    frozenset(filter(None, choices))
    for choices in itertools.product(
        (None, ChatRule.RESULTS_AS_USER),
        (None, ChatRule.SHORT_IDS, ChatRule.NAMED_IDS),
        (None, ChatRule.EMPTY_THOUGHT),
        (None, ChatRule.NULL_CONTENT, ChatRule.BLANK_CONTENT),
        (None, ChatRule.ARGUMENTS_AS_TEXT),
    )
)
"""Every way to hand a past call to a template, in the order in which they are tried."""


@dataclass(frozen=True, slots=True)
class TemplateRules:
    """The rules that one template needs."""

    rules: frozenset[ChatRule] = frozenset()
    reasoning_fields: tuple[str, ...] = ("reasoning", "reasoning_content", "thinking")
    """The keys under which a message carries its reasoning."""

    def plus(self, *rules: ChatRule) -> "TemplateRules":
        return replace(self, rules=self.rules.union(rules))

    def describe(self) -> dict[str, str]:
        return {rule.label: rule.value for rule in ChatRule if rule in self.rules}


class AppliedRules:
    """The rules in force for one conversation, and the paths at which each was used."""

    def __init__(self, needs: TemplateRules) -> None:
        self.rules = needs.rules
        self.used: list[tuple[ChatRule, str]] = []

    def use(self, rule: ChatRule, path: str) -> bool:
        """Return whether the rule is in force, and if so record its use at `path`."""
        if rule not in self.rules:
            return False
        self.used.append((rule, path))
        return True
