"""Bug reports often quote the error on its own, and then show the log that led to it."""

from oomwatch.records.run import Run


def absorb_quoted_error(first: Run, second: Run) -> bool:
    """Whether `first` is only such a quotation. If so, `second` now has its failure."""
    if first.stage or first.stats or len(first.failures) != 1 or first.failures[0].stamp:
        return False
    quoted, own = first.failures[0], second.fatal_failure
    if own is not None:
        return own.kind == quoted.kind and quoted.allocation in (None, own.allocation)
    if second.serving is not False or second.stopping:
        return False
    if not quoted.serving:
        quoted.serving, quoted.stage = False, second.stage
    second.failures.append(quoted)
    second.launch.resolved = {**first.launch.resolved, **second.launch.resolved}
    return True
