"""Where a server runs, and which of many servers' reports belong together."""
