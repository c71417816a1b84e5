"""`endturn batch`."""
