"""What the operator tools share."""


class ToolError(Exception):
    """A tool cannot run. The message is one line that names the cause and the way out."""
