"""For `torchrun -m tomlens` and `accelerate launch -m tomlens`."""

from tomlens.app.cli import main

main()
