"""Model-written stimuli for functional localizers, and small sets on which to test ablations."""
