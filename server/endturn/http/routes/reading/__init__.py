"""What a request brings, read within the server's limits."""
