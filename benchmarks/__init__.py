"""The measurements behind docs/project/performance.md. Run them on a quiet machine with `make bench`."""
