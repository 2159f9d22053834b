"""The argument parser. Commands import torch only when they run, so that `--help` is fast."""

from argparse import ArgumentParser
from typing import NoReturn

from derainmodels.cli import evaluate, export, info, run, synth, train

_COMMANDS = {
    "run": run,
    "eval": evaluate,
    "train": train,
    "synth": synth,
    "export": export,
    "info": info,
}


class _OneLineErrorParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def create_parser() -> ArgumentParser:
    root = _OneLineErrorParser(prog="derain", description="Remove rain from photos and video.")
    subparsers = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=module.SUMMARY, description=module.SUMMARY)
        subparser.set_defaults(run_command=module.run_command)
        module.add_arguments(subparser)
    return root
