"""The commands on dialogues: `tomlens trace` and `tomlens align`."""
