"""Fixes, and changes to avoid.

`levers` lists what can be changed, and `pool_size` moves the KV pool. `solver` combines them until the memory model
passes every check. `directions` is for a model with too few figures, and `actions` for what no model describes.
"""
