"""The one exception that callers need to catch."""


class SharkrunError(Exception):
    """Bad input or an unusable environment. The message is one line, fit to show to a user."""
