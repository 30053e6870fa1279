"""`oomwatch rehearse`: start the user's own vLLM, send it its worst loads, and say whether it survives."""
