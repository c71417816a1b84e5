"""What a checkpoint's small files say. Nothing here reads weights."""
