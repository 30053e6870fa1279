"""Phases, peaks, episodes and incidents, from a running server's observations or from a saved log's runs."""
