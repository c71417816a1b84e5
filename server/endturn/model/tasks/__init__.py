"""What a checkpoint is for, and what its small files say about doing that."""
