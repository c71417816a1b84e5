"""Decide whether a message whose role is not one of OpenAI's five can reach the model."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from endturn.core.conversation import ROLES, Chat
from endturn.core.errors import RequestError, did_you_mean, misspelt, shorten
from endturn.core.objections import Objections
from endturn.model.chat.adapt.rules import TemplateRules
from endturn.model.chat.samples import ChatShape, TurnShape, first_lost, render_shape
from endturn.model.chat.template import ChatTemplate
from endturn.model.tokenizer.codec import Codec

MAX_LENGTH = 64
MAX_ROLES = 32
"""The most other roles in one chat. Each new one costs a few renderings of the template."""

_STANDARD = frozenset(ROLES)
_CACHED_ROLES = 256
# Granite's roles hold JSON, as in `document {"document_id": "1"}`. Markers are made of the rest.
_PLAIN = re.compile(r"\w[^<>\[\]|\uff5c]*")
_UNKNOWN = "qzrole"
# A template may take a role only in some places, as when it has the roles alternate.
_SAMPLES = (("user", None), ("user", "assistant", None), (None, "user"))


class RoleVerdict(NamedTuple):
    refusal: str = ""
    is_shown: bool = True
    """False if the prompt has the message's text, but nothing that tells its role."""


def screen_roles(chat: Chat, objections: Objections, judge: Callable[[str], RoleVerdict]) -> Chat:
    """Object to each other role that `judge` refuses. Where that is allowed, it becomes 'user'."""
    others = {message.role for message in chat.messages} - _STANDARD
    if not others:
        return chat
    verdicts: dict[str, RoleVerdict] = {}
    messages = []
    for message in chat.messages:
        if (role := message.role) in others:
            path = f"{message.path}.role"
            if role not in verdicts:
                if len(verdicts) == MAX_ROLES:
                    reason = f"a chat can have at most {MAX_ROLES} roles besides the usual ones."
                    raise RequestError(path, reason, code="limit_exceeded")
                verdicts[role] = _check_text(role) or judge(role)
            if refusal := verdicts[role].refusal:
                objections.unknown(path, refusal)
                message = message._replace(role="user")
            elif not verdicts[role].is_shown:
                reason = "this model's chat template writes the message, but not its role."
                objections.reject_if_strict(path, reason)
        messages.append(message)
    return replace(chat, messages=messages)


def path_to_blame(chat: Chat, path: str) -> str:
    """Return the path of the role, if the message at `path` has an unusual one, or else `path`."""
    is_unusual = any(m.path == path and m.role not in _STANDARD for m in chat.messages)
    return f"{path}.role" if is_unusual else path


def unless_typo(role: str) -> RoleVerdict:
    """Accept a role, unless it is a usual one misspelt or followed by more words."""
    first_word = _first_word(role)
    if meant := first_word if first_word in _STANDARD else misspelt(role, ROLES):
        return RoleVerdict(f"unknown role '{role}'. Did you mean '{meant}'?")
    return RoleVerdict()


def _first_word(role: str) -> str:
    return re.split(r"[^\w-]", role, maxsplit=1)[0].lower()


def refuse_role(role: str, why: str) -> RoleVerdict:
    hint = did_you_mean(role, ROLES) or f" Use one of {', '.join(ROLES)}."
    return RoleVerdict(f"unknown role '{shorten(role)}': {why}.{hint}")


def _check_text(role: str) -> RoleVerdict | None:
    """Refuse a role that could end its own header, since templates write a role among markers."""
    if len(role) <= MAX_LENGTH and role.isprintable() and _PLAIN.fullmatch(role):
        return None
    rule = f"a role is one line of 1 to {MAX_LENGTH} characters that starts with a letter or digit"
    return refuse_role(role, f"{rule} and has none of < > [ ] |")


class RoleProbe:
    """Finds what a template does with a role, by comparing it with one that no template knows."""

    def __init__(
        self,
        codec: Codec,
        template: ChatTemplate,
        needs: TemplateRules,
        variables: Mapping[str, Any],
    ) -> None:
        self._codec = codec
        self._template = template
        self._needs = needs
        self._variables = variables
        self._judge = functools.lru_cache(_CACHED_ROLES)(self._probe)

    def screen(self, chat: Chat, objections: Objections) -> Chat:
        return screen_roles(chat, objections, lambda role: self._judge(role, bool(chat.tools)))

    def _probe(self, role: str, has_tools: bool) -> RoleVerdict:
        for sample in _SAMPLES:
            render = functools.partial(self._render, sample, has_tools)
            if own := render(role):
                break
        else:
            return refuse_role(role, "this model's chat template does not write such a message")
        unknown = render(_UNKNOWN)
        is_as_unknown = own.lower() == unknown.lower().replace(_UNKNOWN, role.lower())
        # The source must name it too, as a filter such as `trim` also changes how a role looks.
        names = role, role.upper(), _first_word(role)
        if not is_as_unknown and any(map(self._template.names_role, names)):
            return RoleVerdict()  # The template has a rule for this very role.
        if (typo := unless_typo(role)).refusal:
            return typo
        # A template that writes `<|ROLE|>` would let a role spell any special token. Only a model
        # that ends its turn with the next speaker's token says which of them are speakers.
        usual, speakers = self._added_tokens(unknown), self._codec.other_end_ids
        if spelt := (self._added_tokens(own) - usual).keys():
            of_user = (self._added_tokens(render("user")) - usual).keys()
            if not (of_user & speakers and spelt <= speakers):
                return refuse_role(role, "in this model's chat template it spells a special token")
        return RoleVerdict(is_shown=own != unknown)

    def _render(self, sample: tuple[str | None, ...], has_tools: bool, role: str) -> str:
        """Return the prompt for a sample with this role, or '' if a message is refused or lost."""
        turns = tuple(TurnShape(each or role) for each in sample)
        shape = ChatShape(turns, has_tools)
        text = render_shape(self._template, self._needs, shape, self._variables) or ""
        return text if first_lost(text, turns) is None else ""

    def _added_tokens(self, text: str) -> Counter[int]:
        return Counter(filter(self._codec.added_ids.__contains__, self._codec.encode(text)))
