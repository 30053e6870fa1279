"""The plan for a command line: whether it starts, what it holds, and what to change."""
