"""Keep one model's load from changing the dtype of the tensors that other models create.

transformers sets torch's default dtype while it builds a model's layers, and that default belongs
to the whole process. The other models' steps wait out that moment, which ends before any weights
are read.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch

# A load does not wait longer than this for the step of an engine that is frozen.
_LONGEST_STEP_SECONDS = 30


class _DefaultDtype:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._is_borrowed = False
        self._steps = 0

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Run one step of a model under the usual default."""
        with self._changed:
            self._changed.wait_for(lambda: not self._is_borrowed)
            self._steps += 1
        try:
            yield
        finally:
            with self._changed:
                self._steps -= 1
                self._changed.notify_all()

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Load a model, and let no step run while the load has set another default."""
        usual, set_default = torch.get_default_dtype(), torch.set_default_dtype

        def set_between_steps(dtype: torch.dtype) -> None:
            with self._changed:
                self._is_borrowed = dtype != usual
                if self._is_borrowed:
                    self._changed.wait_for(lambda: not self._steps, _LONGEST_STEP_SECONDS)
                set_default(dtype)
                self._changed.notify_all()

        try:
            with patch.object(torch, "set_default_dtype", set_between_steps):
                yield
        finally:
            set_between_steps(usual)


DEFAULT_DTYPE = _DefaultDtype()
