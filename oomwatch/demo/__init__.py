"""`oomwatch demo`: recorded drills on the simulated GPU, replayed through the same pipeline as a live server."""
