"""`endturn serve`."""
