"""The one model of a GPU's memory: its parts, the ledger, and the checks that a server must pass.

`setup` settles every flag, and `parts` estimates the parts. `model` sizes the pool, and `checks` tests each step of a
start, the serving peak and the demand for KV cache. `calibration` fits all that to a real start and its `shortage`.
"""
