"""How many rows may run at once. Only a failure tells how many the memory really holds."""

_STEPS_PER_ROW = 16


class RowLimit:
    """Cut when a batch fails, and raised slowly, since the shortage may pass."""

    def __init__(self, maximum: int) -> None:
        self.rows = self._maximum = maximum
        self._good_steps = 0

    def lower_to(self, rows: int) -> None:
        self.rows, self._good_steps = rows, 0

    def count_good_step(self) -> None:
        self._good_steps += 1
        if self.rows < self._maximum and self._good_steps % _STEPS_PER_ROW == 0:
            self.rows += 1

    def reset(self) -> None:
        self.rows = self._maximum
