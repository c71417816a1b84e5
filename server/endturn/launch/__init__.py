"""From what an operator typed to a running generator. Shared by the command and by Python."""
