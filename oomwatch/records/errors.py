"""The one error that users are meant to read."""


class UserError(Exception):
    """Unusable input, arguments or surroundings. The command line prints its one line and exits 2."""
