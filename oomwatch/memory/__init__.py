"""Where a GPU's memory goes: its parts, their estimates, the ledger, and the checks that a start must pass.

`setup` settles every flag. `parts` estimates the parts, and `calibration` replaces those that a server measured.
`model` sizes the pool, and `checks` tests each step of a start. `failure_context` holds what is known of one failure.
"""
