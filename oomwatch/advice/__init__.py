"""Fixes and the changes to avoid, with their arithmetic. A function returns None where its fix can't help."""
