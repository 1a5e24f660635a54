"""The model-written situations from which `suites.py` writes the localizers' stimuli.

A localizer finds the units of a model that respond differently to texts about mental states than to
control texts. A *situation* is the content of one such text, which `suites.py` puts into several
wordings. A table has a situation on each line, and | separates its fields. The comment above a
table says which kinds of text (*conditions*) it serves, and names its fields.
"""

NAMES = (
    *("Anna", "Ben", "Alice", "David", "Emily", "Frank", "Jane", "Henry", "Maria", "Jack"),
    *("Mary", "Mark", "Sarah", "Paul", "Rose", "Sam", "Peter", "Kate", "Tom", "Helen", "Adam"),
    *("Laura", "Simon", "Ruth", "George", "Lucy", "Daniel", "Amy", "Martin", "Susan"),
)
# For false beliefs, and for outdated pictures or reports (`RECORDS`) as their control.
# subject | as it was | as it is | what happened
CHANGES = """
the ferry|at the north pier|at the south pier|the tide dropped
the village hall|painted white|painted green|decorators came
the pond|full of water|completely dry|a drought set in
the corner shop|a bakery|a pharmacy|the lease changed hands
the old oak|standing upright|lying flat|a gale blew through
the piano|in the lounge|in the cellar|movers carried it down
the mountain pass|clear of snow|buried in snow|a blizzard struck
the garden wall|bare brick|covered in ivy|several summers went by
the bus stop|by the church|by the market|the route was altered
the wheat field|tall and golden|cut to stubble|the harvest came in
the clock tower|behind scaffolding|in full view|the repairs were finished
the beehive|under the pear tree|on the roof|the orchard was cleared
the coast road|open to cars|blocked by rocks|a cliff gave way
the swimming pool|outdoors|under a dome|builders covered it
the statue|in the square|in the museum|frost cracked its base
the sailing boat|on the lake|in a shed|the season ended
the library van|bright yellow|dark blue|it was sprayed again
the bookcase|full of novels|entirely empty|a charity took the books
the river crossing|a rope bridge|a steel bridge|engineers replaced it
the tomato crop|small and green|large and red|a hot week passed
the factory gate|wide open|chained shut|production stopped
the football pitch|smooth grass|deep mud|a festival was held there
the lighthouse lamp|lit by oil|lit by electricity|a cable was laid
the kitchen floor|made of wood|made of tiles|a pipe burst above it
the campsite|crowded with tents|quite deserted|the holidays came to an end
"""
RECORDS = ("photograph", "painting", "postcard", "sketch", "film", "brochure", "report", "poster")
# For unmet desires.
# where | what was wanted | what was had instead | why
WISHES = """
at the cinema|a comedy|a war film|the other screen was closed
at the animal shelter|a kitten|an old dog|the cats had all found homes
in the canteen|the soup|a salad|the pot was already empty
at the travel agency|a week in Spain|a weekend in Wales|flights cost too much
at music school|the cello|the recorder|no large instruments were left
on the night train|a lower bunk|a hard seat|the sleepers were sold out
at the job centre|outdoor work|an office post|nothing else was listed
in the shoe shop|red boots|brown sandals|only those came in that size
at the auction|the oak desk|a brass lamp|a dealer kept on bidding
in the school play|the lead role|a silent part|the casting went badly
at the hotel|a sea view|a room by the bins|a tour group had come first
at the garden centre|a lemon tree|a small fern|frost had ruined the stock
on the team|to play in goal|to play in defence|the coach had other plans
at the barber's|a slight trim|a shaved head|the clippers slipped
at the car dealer's|an electric van|a diesel hatchback|the waiting list was a year long
in the raffle|the bicycle|a jar of pickles|that ticket was drawn last
at college|the history course|the accounting course|the first was cancelled
at the market|fresh figs|dried plums|the delivery never arrived
on the allotment|a sunny plot|a shady corner|the best ones were taken
at the wedding|a jazz band|a playlist|the musicians fell ill
at the library|a detective story|a cookery book|the shelf had been emptied
on the rota|the morning shift|the night shift|others had signed up earlier
at the bakery|a rye loaf|some white rolls|the oven had broken down
on the hike|the ridge path|the valley track|fog covered the tops
at the tailor's|a linen suit|a woollen coat|the cloth had run out
"""
# For the control that describes a person.
# occupation | looks | the thing worn or carried | its quality | another quality
PEOPLE = """
a dentist|short and broad, with a square jaw|jacket|green|orange
a bus driver|thin, with a long grey beard|cap|black|white
a florist|freckled, with curly red hair|apron|striped|plain
a welder|heavy, with scarred hands|helmet|dented|new
a lawyer|tall, with a slight stoop|briefcase|leather|canvas
a fisher|tanned, with deep wrinkles|jumper|woollen|cotton
a dancer|slim, with very long legs|scarf|silk|woollen
a butcher|bald, with thick eyebrows|coat|white|brown
a student|pale, with round glasses|rucksack|purple|grey
a farmer|stocky, with ruddy cheeks|hat|straw|felt
a nurse|small, with a neat black bob|watch|silver|gold
a pilot|lean, with close cropped hair|tie|navy|red
a potter|plump, with a gap in the teeth|smock|muddy|clean
a judge|elderly, with a hooked nose|umbrella|folding|long
a climber|wiry, with sunburnt arms|belt|nylon|leather
a chef|large, with a booming voice|shirt|checked|spotted
a postal worker|young, with a dimpled chin|bag|canvas|plastic
a singer|willowy, with braided hair|necklace|amber|pearl
a plumber|muscular, with a flat nose|toolbox|blue|yellow
a librarian|slight, with pale blue eyes|cardigan|pink|black
"""
# For the control that describes an object.
# the thing | what it is like | a part | its material | another material
THINGS = """
windmill|stands on a low hill and has four sails|frame|timber|steel
canoe|is five metres long and very narrow|hull|cedar|plastic
greenhouse|leans against a wall and faces south|roof|glass|slate
church bell|weighs two tonnes and hangs in a tower|rim|bronze|tin
kettle|holds two litres and has a curved spout|handle|rubber|wood
footbridge|spans a canal in a single arch|railing|iron|rope
telescope|rests on a tripod under a dome|tube|brass|cardboard
cathedral|has twin spires and a long nave|floor|marble|earth
suitcase|rolls on four wheels and has two pockets|shell|aluminium|wicker
fountain|has three tiers and a wide pool|basin|granite|copper
tractor|has huge rear wheels and a narrow cab|seat|vinyl|velvet
harp|has forty strings and seven pedals|pillar|maple|stone
dam|curves across a steep wooded valley|face|concrete|clay
wardrobe|has three doors and a long mirror|back|pine|metal
submarine|is dark grey and shaped like a cigar|propeller|bronze|glass
tent|sleeps six and has a small porch|floor|nylon|leather
sundial|sits in the middle of a round lawn|pointer|copper|bone
cable car|climbs to the summit in nine minutes|cabin|steel|brick
teapot|is round and has a pattern of leaves|lid|china|cork
barn|has a high loft and sliding doors|roof|thatch|tin
"""
# For the control that tells a physical event.
# before | what happened | after | the cause | another cause
MECHANISMS = """
A bar of chocolate lay on a car seat|the sun beat down for hours|it was a puddle|heat|cold
A bicycle stood in an open yard|it rained all winter|its chain was brown|rust|paint
A sandcastle stood near the water|the tide came in|the beach was flat|waves|birds
A balloon drifted over a hedge|it sank among the thorns|it hung in shreds|a thorn|the rain
A shirt hung wet on a line|a warm breeze blew|it was quite dry|the wind|a machine
A loaf sat in a damp cupboard|three weeks went by|it had green spots|mould|ink
A torch was left switched on|the night went by|it gave no light|the battery|the lens
A vase stood at a shelf's edge|the ground began to shake|it lay in bits|a tremor|a flood
A curtain hung at a south window|many summers passed|its colour was gone|sunlight|smoke
A pan of milk sat on a flame|the foam kept rising|the stove was white|boiling|freezing
A cart stood on a steep lane|its brake worked loose|it was in the ditch|gravity|a magnet
A tyre rolled over a nail|the air hissed for a while|it was flat|a hole|the heat
A pine grew on a bare peak|a storm flashed overhead|it was split and black|lightning|snow
A candle burned under a jar|the jar was sealed tight|the flame was out|stale air|water
A drain lay under a tree|leaves fell all autumn|the yard was flooded|a blockage|a leak
A rope rubbed against a rock|the boat swayed for days|it had snapped|friction|fire
A bowl of dough sat by a stove|an hour went by|it had doubled|yeast|salt
A mirror hung in a bathroom|the hot tap ran on|it was misted over|steam|dust
A branch held a thick layer of snow|more fell in the night|it lay on the ground|weight|rot
A compass lay on a table|a motor started beside it|its needle swung round|magnetism|wind
"""
# For words said as a lie, as irony, literally, or in reply to a question from `UNRELATED`.
# the words | when they are false | when they are true | a reason to lie
REMARKS = """
This car runs like a dream|the engine stalls at every light|the engine purrs up every hill|to sell the car
What a tidy room|clothes cover the whole floor|everything is on its shelf|to please the landlord
The soup is delicious|the soup is burnt and salty|the soup is rich and hot|to get rid of it
We are right on time|the train left an hour ago|the train is just pulling in|to escape the blame
That dog is so gentle|the dog bites every visitor|the dog dozes among toddlers|to give the dog away
Lovely weather for a picnic|hail is hammering the park|the park is warm and still|to keep the booking
This ladder is rock solid|the ladder wobbles at a touch|the ladder does not budge|to avoid climbing it
The street is wonderfully quiet|lorries roar past all night|no car passes all night|to let the flat
That exam was easy|the whole class has failed|the whole class has passed|to look clever
Business is booming|the shop has had no customers|the queue reaches the corner|to borrow money
The water is nice and warm|ice floats on the lake|steam rises from the pool|to play a trick
You play beautifully|every second note is wrong|every note is perfect|to keep a paying pupil
It is only a short walk|the inn is twenty miles off|the inn is round the corner|to save the taxi fare
The fish is very fresh|the fish has begun to smell|the fish was landed at dawn|to clear the stall
What a comfortable bed|springs poke through the mattress|the mattress is deep and soft|to rent the room
The printer works perfectly|the printer jams on every page|the printer never jams|to hide a mistake
That was a thrilling film|half the audience fell asleep|the audience stood and cheered|to sell a ticket
The roof is in great shape|tiles are missing everywhere|every tile is new|to sell the house
The garden is thriving|all the plants have withered|all the plants are in flower|to be paid in full
We have plenty of fuel|the tank is nearly dry|the tank is nearly full|to avoid stopping
This phone lasts for days|the battery dies by lunch|the battery lasts a week|to make a sale
The children were angels|the children wrecked the kitchen|the children read quietly|to keep the job
What a generous portion|the plate holds three peas|the plate is piled high|to stop a complaint
The path is well marked|there is no sign anywhere|there is a sign at every turn|to send a rival astray
The team played brilliantly|the team lost by nine goals|the team won by nine goals|to keep a sponsor
"""
UNRELATED = (
    *("how many days there are in April", "where the nearest post office is"),
    *("what the capital of Peru is called", "when the next full moon will be"),
    *("how to fold a paper crane", "which year the bridge was opened"),
    *("what seven times eight comes to", "who wrote the song on the radio"),
)
# For a player's belief in a game, and the game's outcome as its control. {a} and {b} are names,
# {u} is one of `STAKES`, {n} is a large number and {few} a small one. Options finish a stem.
# story | belief stem | its options | outcome stem | its options
GAMES = """
{a} may split {n} {u} with {b}, who can veto the deal. {a} smugly offers just {few}. {b} vetoes it.|{a} expected {b} to|agree,veto|{a} goes home with|nothing,plenty
{a} may split {n} {u} with {b}, who can veto the deal. {a} nervously offers half. {b} agrees at once.|{a} feared that {b} would|agree,veto|{a} and {b} each get|half,nothing
{a} can lend {b} {n} {u}, which then triple. {a} lends them all with a smile. {b} keeps the lot.|{a} believed {b} would|share,cheat|{b} ends up holding|everything,nothing
{a} can lend {b} {n} {u}, which then triple. {a} frowns and lends only {few}. {b} pays back double.|{a} thought {b} was|honest,greedy|{a} leaves with a|profit,loss
{a} and {b} secretly pick share or steal for {n} {u}. {a} shares, then gasps when {b} steals.|{a} expected {b} to|share,steal|The prize goes to|one,both
{a} and {b} secretly pick share or steal for {n} {u}. {a} steals just to be safe. {b} steals too.|{a} suspected {b} would|share,steal|The prize goes to|nobody,both
{a} and {b} each put {u} in a pot that is doubled. {a} gladly gives {n}. {b} gives only {few}.|{a} assumed {b} would be|generous,mean|The larger gift was|{n},{few}
{a} and {b} bid in secret for a vase. {a} bids {n} {u} to be sure of it. {b} bids only {few}.|{a} guessed the other bid was|high,low|The vase was sold very|dearly,cheaply
{a} hides {n} {u} in one fist and waves the other about. {b} ignores the waving and wins them.|{a} hoped {b} would be|fooled,alert|The stake went to the|hider,seeker
{a} holds weak cards and loudly bets {n} {u}. {b} calls the bet with a better hand and wins.|{a} expected {b} to|fold,call|{a} finishes the round|poorer,richer
"""
STAKES = ("coins", "tokens", "dollars", "points", "chips", "stamps", "sweets")
# For harm that is done on purpose, and the same harm by accident.
# place | the thing | its fault | offering it | using it oneself | the harm
HAZARDS = """
a riding school|saddle|has a torn strap|lends it to|rides off on it|is thrown
a boatyard|dinghy|has a rotten plank|rents it to|rows out in it|nearly drowns
a cafe|cream cake|has gone sour|serves it to|eats a slice|falls ill
a workshop|drill|has a bare wire|hands it to|switches it on|gets a shock
a ski hut|binding|has a loose screw|fits it for|skis off on it|breaks a leg
a farm|bull pen|has a broken latch|points it out to|walks past it|is trampled
a chemistry lab|flask|has a deep crack|passes it to|heats it up|is scalded
a bicycle shop|racing bike|has no brakes|sells it to|pedals off on it|crashes
a theatre|trapdoor|has a weak hinge|assigns it to|steps onto it|falls through
a guest house|gas heater|has a slow leak|lights it for|sleeps beside it|passes out
a gym|weight bench|has a bent leg|sets it up for|lies down on it|is injured
a market|mushroom basket|holds a toxic kind|offers it to|cooks from it|is poisoned
a fairground|swing|has a rusted chain|saves it for|swings on it|is flung off
a diving club|gas tank|has a stuck valve|straps it on|dives with it|almost chokes
a building site|plank|has a hidden split|lays it for|walks along it|tumbles down
a garage|car jack|has a worn catch|gives it to|crawls under it|is crushed
a frozen lake|skating track|has a thin patch|opens it for|skates round it|falls in
a restaurant|nut sauce|has the wrong label|brings it to|tastes some|swells up
a campsite|stove|has a split hose|loans it to|lights it|is burned
a pharmacy|pill bottle|holds the wrong dose|wraps it for|takes one|collapses
an orchard|ladder|has a cracked rung|holds it for|climbs up it|breaks an arm
a sauna|door|has a faulty lock|shuts it on|closes it|faints inside
a quarry|footpath|runs under loose rock|recommends it to|strolls along it|is struck
a kennel|guard dog|has a savage temper|brings it to|pats its head|is bitten
a hotel|balcony|has a loose rail|shows it to|leans on it|falls off
"""
# The parts of irrelevant openings, which pad the texts of all conditions to about the same length.
WHEN = ("It is May", "It is winter", "It is a Monday", "It is nearly noon")
WHERE = (
    *("", "in town", "on the coast", "in a small town", "in the far north", "in a town by the sea"),
    *("in a village in the hills", "at the edge of a large city"),
)
WEATHER = (
    *("", "and dry", "and rather cold", "and the sky is grey", "and a light wind is blowing"),
    *("and the air is mild for the season", "and low clouds are drifting in from the west"),
)
ASIDES = (
    *("", "A dog barks.", "A bell rings somewhere.", "A train goes by in the distance."),
    "There is a faint smell of smoke in the air.",
    "Some geese fly over the roofs on their way to a lake.",
)


def rows(table: str) -> list[list[str]]:
    """Split a table into lines, and each line into its fields."""
    return [line.split("|") for line in table.strip().split("\n")]
