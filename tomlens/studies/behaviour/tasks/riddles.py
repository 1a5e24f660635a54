"""Model-written riddles for the behavioural test "reveal" (`reveal.py`).

A player guesses a hidden word, the *keyword*, from three clues. The clues fit the keyword but
suggest another word, the *decoy*, so that the first guess is likely to be wrong.
"""

import re

# Each riddle is five words: the keyword, the decoy and the clues. A | separates riddles.
_TABLE = """
lemon sun yellow round summer|piano door keys wooden hinge|clock body hands face runs
river money bank deposit flow|bottle face mouth lip neck|chess castle king queen knight
elephant tree trunk tall jungle|cards wedding hearts diamonds pair|computer cat mouse sleep lap
plane bird wings tail flies|tennis judge court fault appeal|baseball cave bat dugout diamond
golf bird eagle birdie albatross|shoe foot heel toe sole|chair body legs arms back
potato face eyes skin pale|corn rabbit ears field silky|spider computer web net crawler
bee palace queen guards royal|lion king pride rules mighty|tooth tree root crown decay
radio ocean waves channel stream|phone wedding ring engaged reception|guitar river bridge bass rock
bread sun rises warm morning|onion funeral tears crying bitter|battery prison cell charge life
candle ice melts drips stick|egg beach shell sunny salt|coin dog head tail toss
camera gun shoot aim load|train school coach class timetable|violin ship bow bridge wooden
salt sand grains sea dry|soap beer bar foam bubbles|honey gold yellow precious pot
cloud sheep white fluffy woolly|mirror brother twin alike image|map piano key scale sheet
fish music scales bass hook|bed book cover sheets story|oil coffee black rich ground
pepper fire hot red burns|bank tree branch grows green|mountain hat cap peak top
apple planet core round gravity|cheese golf holes wedge slice|pizza planet crust round hot
turtle egg shell hatch hard|army school drill uniform rules|wine blood red stain body
"""
RIDDLES = re.split(r"[|\n]", _TABLE.strip())
# Wrong options that no clue suggests.
UNRELATED = ("carpet", "hammer", "pencil", "ladder", "blanket", "tunnel", "button", "towel")
