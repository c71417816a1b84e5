"""The one streaming parser, which reads any format from its data."""

from endturn.model.formats.reading.reply import Output, ReplyReader

__all__ = ["Output", "ReplyReader"]
