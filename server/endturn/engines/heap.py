"""Give freed memory back to the system."""

import ctypes
import itertools

# Only glibc has it, and only glibc needs it.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_grammars = itertools.count(1)
_GRAMMARS_PER_TRIM = 64


def note_grammar() -> None:
    """Each compiling thread has a heap, in which evicted grammars leave holes that glibc keeps."""
    if _malloc_trim and next(_grammars) % _GRAMMARS_PER_TRIM == 0:
        _malloc_trim(0)
