from tomlens.stories.generate.world import World


def after_a_move(*, away):
    world = World(["Anna", "Ben"])
    world.happen("box")
    if away:
        world.leave("Anna")
    world.happen("bag")
    return world


def test_an_absent_agent_keeps_the_old_belief_and_the_mover_knows_it():
    world = after_a_move(away=True)
    world.enter("Anna")
    assert (world.reality(), world.belief("Anna"), world.belief("Ben")) == ("bag", "box", "bag")
    assert world.belief("Ben", "Anna") == world.belief("Anna", "Ben") == "box"


def test_a_witness_updates_unless_they_missed_it():
    world = after_a_move(away=False)
    assert world.belief("Anna") == world.belief("Ben", "Anna") == "bag"
    world.missed("Anna")
    assert world.belief("Anna") == "box"


def test_an_unnoticed_witness_gives_a_false_belief_of_second_order():
    world = after_a_move(away=True)
    world.saw("Anna", noticed=False)
    assert world.belief("Anna") == world.belief("Anna", "Ben") == "bag"
    assert world.belief("Anna", "Anna") == "bag"
    assert world.belief("Ben", "Anna") == "box"


def test_an_appearance_changes_belief_and_not_reality():
    world = after_a_move(away=False)
    world.happen("jar", real=False)
    assert (world.reality(), world.belief("Anna"), world.belief("Cara")) == ("bag", "jar", None)
