"""Runs the recfuse command."""

import subprocess

from recfuse_command import native_root


def command(*arguments, status=0, **options):
    result = subprocess.run(
        [native_root() / "bin" / "recfuse", *map(str, arguments)],
        capture_output=True,
        text=True,
        **options,
    )
    assert result.returncode == status, result.stderr + result.stdout
    return result


def refusal(*arguments, **options):
    """The message of a refused command: one line, with no stack trace."""
    (message,) = command(*arguments, status=2, **options).stderr.splitlines()
    assert len(message) < 500
    return message
