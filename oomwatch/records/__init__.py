"""The vocabulary, as plain typed records. Sizes are bytes, times are Unix seconds, and None means unknown."""
