"""The localizer study of Tsvilodub et al. (2026). Users call `tomlens.localizers`."""
