"""`endturn check` and `endturn bench`, which reach any server only over HTTP."""
