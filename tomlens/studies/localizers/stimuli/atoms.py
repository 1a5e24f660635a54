"""The ATOMS categories (Beaudoin et al., 2020) as tags on tasks. The tags are model-labelled."""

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
