"""Failures that the user can act on. They are shown as a message, without a traceback."""


class UserError(Exception):
    """Bad input, or an outside service that failed. The message names the cause and the remedy."""
