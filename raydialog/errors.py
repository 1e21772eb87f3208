"""The exceptions that users are meant to see."""


class InputError(Exception):
    """Something the user can fix, told in one line that names the file, row or key."""


class ServiceError(InputError):
    """An endpoint is down, rate-limited or misconfigured, whatever the text of the request."""


class DivergedError(ArithmeticError):
    """The loss has blown up. A gradient that is not finite never reaches the weights."""
