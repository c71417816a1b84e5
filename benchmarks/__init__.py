"""The measurements in docs/project/performance.md. Run `make bench` on a quiet machine."""
