"""The rule for a template that has no form for an image."""

from collections.abc import Sequence

from endturn.core.conversation import Message


def images_as_text(messages: Sequence[Message], mark: str, *, in_place: bool) -> list[Message]:
    """Write `mark` into the text for each image, on a line of its own.

    These models were trained with the image before the question, so a message's images go first.
    Text between two images says which is which, so there they keep their places.
    """
    written = []
    for message in messages:
        if not isinstance(parts := message.content, str):
            places = [i for i, part in enumerate(parts) if not isinstance(part, str)]
            if places and places[-1] - places[0] < len(places) and not in_place:
                parts = sorted(parts, key=lambda part: isinstance(part, str))
            lines = (part if isinstance(part, str) else mark for part in parts)
            message = message._replace(content="\n".join(filter(None, lines)))
        written.append(message)
    return written
