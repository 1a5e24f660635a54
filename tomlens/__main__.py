"""For `torchrun -m tomlens` and `accelerate launch -m tomlens`."""

from tomlens.cli.main import main

main()
