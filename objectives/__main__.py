"""Starts the command, as `objectives` or as `python -m objectives`."""

import sys


def main() -> int:
    try:
        from objectives import cli
    except ImportError as error:  # another release of TorchRL, or a missing extra
        sys.exit(f"objectives: error: {error}")
    return cli.main()


if __name__ == "__main__":
    sys.exit(main())
