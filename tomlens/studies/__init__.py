"""The published studies. Each folder holds one study's code, stimuli, results and figures."""
