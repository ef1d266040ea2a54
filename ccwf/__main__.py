"""`python -m ccwf`, which is the command `ccwf`."""

from .cli import main

main(prog_name="ccwf")
