"""The `mqjax` command. Tables go to standard output, and progress to standard error."""

import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from mqjax._util.refusal import Refusal
from mqjax.cli import encoding
from mqjax.cli.arguments import parser
from mqjax.config import user_code

_COMPILING = "sweep", "reproduce", "play", "check"  # not `bench`, which times compilation


def main(arguments: Sequence[str] | None = None) -> int:
    encoding.spell_out_symbols(sys.stdout, sys.stderr)
    options = parser().parse_args(arguments)
    # A scheduler's SIGTERM gets the same checkpoint as Ctrl-C.
    earlier = signal.signal(signal.SIGTERM, _interrupt)
    try:
        if options.command in _COMPILING:
            import_module("mqjax.cli.compile_cache").keep_programs()
        # Only now, and only this one: JAX, SciPy and matplotlib are slow to import.
        import_module(f"mqjax.cli.{options.command}").main(options)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        return 1
    except (Refusal, OSError) as error:
        if isinstance(error, OSError) and user_code.came_through_users_code(error):
            raise
        print(f"mqjax: {error}", file=sys.stderr)
        return 2 if isinstance(error, Refusal) else 1
    except KeyboardInterrupt as interrupt:
        resumes = options.command in ("sweep", "reproduce")
        print("mqjax: stopped." + " The same command goes on from here." * resumes, file=sys.stderr)
        return 128 + (interrupt.args[0] if interrupt.args else signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, earlier)
    return 0


def _interrupt(number: int, frame: Any) -> None:
    raise KeyboardInterrupt(number)
