"""Runs the command line as a module, for `torchrun -m tomlens` and `accelerate launch -m`."""

from tomlens.cli.main import main

main()
