"""The localizer study of Tsvilodub et al. (2026). Users call `tomlens.localizers`.

A functional localizer selects the units, such as residual dimensions or neurons, that respond
differently to target texts, which are about mental states, than to control texts. The study then
ablates those units, to see whether theory of mind and pragmatics depend on the same ones.
"""
