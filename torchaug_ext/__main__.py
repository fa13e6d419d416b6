"""Preview a preset, verify a dataset's files, or describe this installation."""

import argparse
import sys
from collections.abc import Sequence

from torchaug_ext.cli import info, preview, verify


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. Bad input ends it with one line on stderr."""
    parser = argparse.ArgumentParser(prog="python -m torchaug_ext", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    preview.add_arguments(commands.add_parser("preview", help="save a labeled grid of a preset's draws"))
    verify.add_arguments(commands.add_parser("verify", help="decode a dataset, and list its problematic files"))
    commands.add_parser("info", help="show the versions, back ends and JPEG decoder in use")
    options = parser.parse_args(arguments)
    try:
        if options.command != "verify":
            print(info.describe() if options.command == "info" else preview.save_sheet(options))
        elif not verify.run_command(options):
            sys.exit(1)
    except (OSError, ValueError, TypeError) as error:
        sys.exit(f"torchaug_ext: {error}")


if __name__ == "__main__":
    main()
