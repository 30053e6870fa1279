"""This folder goes on vLLM's PYTHONPATH, so it holds nothing but the plugin and its entry point."""
