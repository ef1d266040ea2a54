"""The `ccwf` command within the test's own process, which saves starting an interpreter."""

import signal

from click.testing import CliRunner

from ccwf.cli import main


def ccwf(*arguments, input=None, code=0):
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    try:
        result = CliRunner().invoke(main, list(map(str, arguments)), input, catch_exceptions=False)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    assert result.exit_code == code, result.output
    assert "\x1b" not in result.output
    return result
