"""The daemon's side of the probe."""
