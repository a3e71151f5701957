"""`python -m executor` is the `executor` command."""

from executor.cli import main

if __name__ == "__main__":
    main(prog_name="executor")
