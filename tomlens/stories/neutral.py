"""Model-written texts about no one's mental state, for measuring the side effects of an edit.

An edit is a change to the model, such as steering or ablation. Studies compare the perplexity of
these texts with and without it, to see whether it harms the model in general. The localizer study
also takes the means for its mean ablation from them.
"""

NEUTRAL_TEXTS = (
    "The river rises in the northern hills and runs south for about ninety miles. Near the coast "
    "it widens into a shallow estuary, where the tide leaves long banks of mud twice a day.",
    "To make the dough, mix the flour with salt and warm water, then knead it for ten minutes. "
    "Cover the bowl and leave it in a warm place until it has doubled in size.",
    "A bicycle chain wears faster in wet weather, because grit sticks to the oil and grinds the "
    "links. Regular cleaning with a brush can double the life of the chain and the gears.",
    "The train leaves the central station every half hour between six in the morning and "
    "midnight. The journey to the airport takes forty minutes, with three stops on the way.",
    "Copper conducts heat and electricity better than most other metals. When it is exposed to "
    "damp air for many years, a thin green layer forms and protects the metal underneath.",
    "Most oak trees produce their first acorns after twenty years or more. The crop varies a great "
    "deal from one autumn to the next, depending on the weather during the spring.",
    "The function takes a list of numbers and returns the largest one. If the list is empty, it "
    "raises an error, so the length should be checked before the call is made.",
    "Prices rose by three percent over the year, mainly because of higher costs for fuel and "
    "transport. Wages grew at about the same rate, while exports fell for a second quarter.",
    "The old bridge was built of local stone and has five arches of unequal width. It was closed "
    "to heavy traffic after a flood damaged two of the piers on the eastern side.",
    "Rain will spread from the west during the afternoon and become heavy at times overnight. "
    "Tomorrow should be brighter and colder, with a few showers along the coast.",
    "The home team scored twice in the first half and held the lead until the final minutes. A "
    "late goal from a corner levelled the match, which will be replayed next week.",
    "The moon takes a little under a month to travel around the earth. Because it turns on its "
    "axis in the same time, the same side always faces the planet.",
)
