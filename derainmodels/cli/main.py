"""The entry point of `derain`, which turns errors into one line and an exit status."""

import logging
import os
import signal
import sys
from collections.abc import Sequence

from derainmodels.cli.parser import create_parser
from derainmodels.errors import DerainError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = create_parser().parse_args(argv)
    # Huge pages for torch's large tensors, which are slow to fault in 4 KB at a time.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("derainmodels").setLevel(logging.INFO)
    logging.getLogger("pyvips").setLevel(logging.ERROR)
    try:
        return arguments.run_command(arguments) or 0
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except (DerainError, OSError) as error:
        print(f"derain: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
