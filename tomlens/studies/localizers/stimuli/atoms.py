"""The ATOMS categories (Beaudoin et al., 2020) as tags on tasks. The tags are model-labelled.

ATOMS sorts theory-of-mind abilities into seven categories of mental state. `TAGS` lists the
categories that each built-in task or benchmark tests. `localizers.across_models` uses the tags to
ask which categories predict models' accuracy.
"""

CATEGORIES = (
    *("beliefs", "intentions", "desires", "emotions", "knowledge", "percepts"),
    "non-literal communication",
)
TAGS = {
    "false_belief": ("beliefs", "percepts"),
    "unexpected_contents": ("beliefs", "percepts"),
    "belief_vs_reality": ("beliefs",),
    "whose_belief": ("beliefs", "knowledge"),
    "second_order": ("beliefs", "knowledge", "percepts"),
    "bigtom": ("beliefs", "desires", "percepts"),
    "tomi": ("beliefs",),
    "hitom": ("beliefs", "intentions"),
    "opentom": ("beliefs", "desires", "emotions", "intentions"),
    "fantom": ("beliefs", "knowledge"),
    "simpletom": ("knowledge", "percepts"),
    "tombench": CATEGORIES,
}
