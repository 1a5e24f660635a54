import csv
import json
import re
from collections import Counter
from functools import cache

import datasets
import pytest

import tomlens
from tests import tiny
from tomlens import TomlensError, TomlensWarning, read_benchmark
from tomlens.stories.generate.world import World
from tomlens.stories.pair import check_pairs


@pytest.fixture(scope="module")
def read(data):
    return cache(lambda name, **options: read_benchmark(name, data(name), **options))


def count(questions, key):
    return Counter(question.meta[key] for question in questions)


def groups(items):
    return len({item.group for item in items})


def test_tomi(read, data):
    tomi = read("tomi")
    assert (len(tomi), groups(tomi), len(check_pairs(tomi.pairs()))) == (5994, 999, 404)
    assert set(count(tomi, "story_type").values()) == {1998}
    assert count(tomi, "question_type") == {
        **dict.fromkeys(["memory", "reality", "first_order_0_no_tom"], 999),
        **{f"second_order_{n}_no_tom": 724 for n in (0, 1)},
        **{f"second_order_{n}_tom": 275 for n in (0, 1)},
        **{"first_order_1_no_tom": 595, "first_order_1_tom": 404},
    }
    for question in tomi:
        by_first = re.search("memory|(?<!no)_tom", question.meta["question_type"])
        assert question.answer == question.options[0 if by_first else 1]
    misled = count(tomi.where(condition="false_belief"), "story_type")
    assert (misled["true_belief"], 333 - misled["false_belief"]) == (45, 37)
    assert "dislikes the pumpkin. The" in tomi.pairs()[0].clean
    assert list(read_benchmark("tomi", data("tomi") / "fb_all_test.trace")) == list(tomi)


def simulate(question, sees_on_entering):
    """Hi-ToM's answer by who was in the room at each move."""
    *chain, thing = re.findall(r"(?<=\w )[A-Z]\w+|(?<=the )\w+", question.question)
    rooms, places, world = {}, {}, World([])
    for sentence in question.story.split(". "):
        if found := re.match(r"(.*) (entered|exited) the (\w+)", sentence):
            room = found[3]
            rooms |= dict.fromkeys(
                re.findall(r"[A-Z]\w+", found[1]), found[2] == "entered" and room
            )
            world.present = {name for name, where in rooms.items() if where == room}
            for seen, (where, place) in places.items():
                if sees_on_entering and found[2] == "entered" and where == room:
                    world.happen(place, fact=seen)
        elif found := re.search(r"(?:The|moved the) (\w+) (?:is in|to) the (\w+)", sentence):
            places[found[1]] = room, found[2]
            world.happen(found[2], fact=found[1])
    return world.belief(*chain, fact=thing)


def test_hitom(read):
    hitom, other = read("hitom"), read("hitom", prompting="VP")
    assert (len(hitom), groups(hitom), {len(q.options) for q in hitom}) == (600, 120, {15})
    assert set(count(hitom, "question_order").values()) == {120}
    assert [q.text for q in hitom] == [q.text for q in other]
    differing = [ours for ours, vp in zip(hitom, other, strict=True) if ours.answer != vp.answer]
    assert count(differing, "question_order") == {2: 35, 3: 48, 4: 55}
    odd = [q for q in hitom.where(deception=False) if simulate(q, False) != q.answer]
    assert len(odd) == 10
    unexplained = [q.meta["sample_id"] for q in odd if simulate(q, True) != q.answer]
    assert unexplained == [241, 261, 281, 285, 292, 296]
    with pytest.raises(TomlensError, match="no true-belief and false-belief twins"):
        hitom.pairs()


def test_tombench(read, data):
    bench, tasks = read("tombench"), count(read("tombench"), "task")
    assert sorted(tasks.values(), reverse=True) == [
        *(600, 560, 407, 300, 200, 200, 103, 100, 80),
        *(40, 40, 40, 40, 30, 20, 20, 20, 20, 20, 20),
    ]
    assert Counter(len(q.options) for q in bench) == {4: 2375, 3: 2, 2: 483}
    two = count([q for q in bench if len(q.options) == 2], "task")
    assert two == {"Faux-pas Recognition Test": 280, "Strange Story Task": 203}
    assert sum(len(q.options) == 2 for q in read("tombench", language="zh")) == 484
    assert not any(re.match(r"[A-D]\. ", option) for q in bench for option in q.options)
    (sloppy,) = bench.where(task="Knowledge-Attention Links", line=11)
    assert sloppy.answer == sloppy.options[0]
    with pytest.warns(TomlensWarning, match="1 pair left out"):
        assert len(check_pairs(bench.pairs())) == 99
    assert len(read_benchmark("tombench", data("tombench") / "Hinting Task Test.jsonl")) == 103


def test_opentom(read, data):
    opentom = read("opentom")
    assert (len(opentom), groups(opentom), len(check_pairs(opentom.pairs()))) == (10132, 596, 343)
    assert list(count(opentom, "task").values()) == [596, 1192, 1192, 2384, 1192, 3576]
    assert count(opentom.where(task="attitude"), "observed") == {True: 253, False: 343}
    assert len(read_benchmark("opentom", data("opentom") / "attitude.json")) == 596


def test_the_sets_for_side_effects(read, data):
    assert list(count(read("blimp"), "condition").values()) == [1000] * 4
    assert list(count(read("mmlu"), "condition").values()) == [100, 126, 100, 545]
    assert len(read("mmlu", split="dev")) == 20
    logic = read("mmlu").where(condition="formal_logic")
    assert sum("\n" in q.question + "".join(q.options) for q in logic) == 67
    assert Counter(q.answer for q in read("mrpc")) == {"yes": 3, "no": 3}
    assert 'Second: " The foodservice' in read("mrpc")[0].question
    assert (len(read("qnli")), len(read("qnli", split="train"))) == (5, 5)
    with pytest.raises(TomlensError, match="no column 'label'"):
        read("qnli", split="test")


def test_a_benchmark_states_its_terms(read):
    assert re.search(r"5,994.*Nickel.*CC BY-NC.*Known error: In 140", repr(read("tomi")), re.S)
    with pytest.raises(TomlensError, match="values are: 'memory'"):
        read("tomi").where(condition="dream")


@pytest.mark.pretrained
@pytest.mark.parametrize(("name", "n"), [("bigtom", 200), ("tomi", 404), ("tombench", 99)])
@pytest.mark.slow
def test_a_head_sweep_takes_every_pair(read, name, n, tmp_path):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("gpt2")
    config = transformers.GPT2Config(n_embd=8, n_layer=2, n_head=2)
    tiny.randomise(transformers.GPT2LMHeadModel(config)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    sweep = tomlens.patch(tomlens.load_model(tmp_path), read(name).pairs(), "head")
    assert sweep.scores.shape == (n, 2, 2)
    assert abs(sweep.raw).max() > 0


def test_fantom_by_its_layout(tmp_path):
    def asked(kind, answer, **more):
        fields = {"question": f"{kind}?", "question_type": kind, "correct_answer": answer}
        return fields | {"missed_info_accessibility": "inaccessible"} | more

    record = {
        "set_id": "3-0-1",
        "conv_id": 3,
        "short_context": "Al: Hi.",
        "full_context": "Al: Oh.",
    }
    record["factQA"] = {"question": "What pet?", "correct_answer": "A cat."}
    record["beliefQAs"] = [asked("tom:belief:inaccessible", "No idea.", wrong_answer="A cat.")]
    for key in ("answerability", "infoAccessibility"):
        record[f"{key}QAs_binary"] = [asked(key, answer) for answer in ("yes", "no", "no:long")]
        record[f"{key}QA_list"] = asked(key, ["Bo", "Al"], wrong_answer=["Cy"])
    (tmp_path / "fantom_v1.json").write_text(json.dumps([record]))
    short, full = (read_benchmark("fantom", tmp_path, context=c) for c in ("short", "full"))
    assert [q.answer for q in short] == ["No idea.", *["yes", "no", "Al, Bo"] * 2]
    assert (len(full), full[0].story, short[0].meta["condition"]) == (9, "Al: Oh.", "false_belief")
    assert ["A cat." in q.question for q in short[1::3]] == [False, True]
    del record["factQA"]
    (tmp_path / "fantom_v1.json").write_text(json.dumps([record]))
    with pytest.raises(TomlensError, match=r"set 1 is not laid out.*lacks 'factQA'"):
        read_benchmark("fantom", tmp_path)


def test_simpletom_by_its_layout(tmp_path):
    row = {"id": "x", "story": "The tin is empty.", "question": "Does Al know?", "answerKey": "B"}
    row["choices"] = {"text": ["Yes", "No"], "label": ["A", "B"]}
    for subset in ("behavior-qa", "mental-state-qa"):
        (tmp_path / subset).mkdir()
        (tmp_path / subset / "test.jsonl").write_text(json.dumps(row))
    found = read_benchmark("simpletom", tmp_path)
    assert [(q.answer, q.meta["condition"]) for q in found] == [
        ("No", "behavior-qa"),
        ("No", "mental-state-qa"),
    ]
    assert groups(found) == 1
    assert read_benchmark("simpletom", datasets.Dataset.from_list([row]))[0].text == found[0].text


def test_lm_pragmatics_by_its_layout(tmp_path):
    prompt = (
        "Task: Pick one.\n\nScenario: Al says,\r\n'Nice.'\nOptions:\n1) Good.\n2) Bad.\nAnswer: "
    )
    for name in ("Irony_prompts_seed0", "Irony_prompts_seed1", "Irony_no-story_prompts_seed0"):
        with (tmp_path / f"{name}_examples0.csv").open("w", newline="") as file:
            header = ["phenomenon", "item_id", "randomized_true_answer", "prompt"]
            csv.writer(file).writerows([header, ["Irony", 1, 2, prompt]])
    (question,) = read_benchmark("lm_pragmatics", tmp_path)
    assert (question.story, question.options, question.answer) == (
        "Al says,\n'Nice.'",
        ("Good.", "Bad."),
        "Bad.",
    )


def test_a_joke_of_lm_pragmatics_does_not_speak_of_numbered_options(tmp_path):
    prompt = "Task: End it. The answer options are 1 or 2.\n\n"
    prompt += "Joke: A cat.\nPunchlines:\n1) X\n2) Y\nAnswer: "
    with (tmp_path / "Humour_prompts_seed0_examples0.csv").open("w", newline="") as file:
        header = ["phenomenon", "item_id", "randomized_true_answer", "prompt"]
        csv.writer(file).writerows([header, ["Humour", 1, 1, prompt]])
    (question,) = read_benchmark("lm_pragmatics", tmp_path)
    assert (question.story, question.question, question.answer) == ("A cat.", "End it.", "X")


def test_blimp_leaves_out_a_pair_of_equal_sentences(tmp_path):
    row = {"sentence_good": "Al runs.", "field": "f", "linguistics_term": "t", "UID": "u"}
    rows = [
        row | {"sentence_bad": bad, "pairID": n} for n, bad in enumerate(["Al run.", "Al runs."])
    ]
    (tmp_path / "u.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.warns(TomlensWarning, match="1 pair of equal sentences left out, such as u-1"):
        assert len(read_benchmark("blimp", tmp_path)) == 1


def test_cola_and_snli_by_their_layouts(tmp_path):
    for folder, comma in ((tmp_path / "raw", ","), (tmp_path / "tokenized", " ,")):
        folder.mkdir()
        (folder / "in_domain_dev.tsv").write_text(f'ab\t1\t\t"Go," he said{comma} twice.\n')
        (folder / "out_of_domain_dev.tsv").write_text("cd\t0\t*\tHim go.\n")
    cola = read_benchmark("cola", tmp_path)
    assert [q.answer for q in cola] == ["yes", "no"]
    assert '"Go," he said, twice.' in cola[0].question

    rows = [
        {"gold_label": g, "sentence1": "A dog runs.", "sentence2": "It moves."}
        for g in ("neutral", "-")
    ]
    (tmp_path / "snli_1.0_dev.jsonl").write_text("\n".join(map(json.dumps, rows)))
    hub = datasets.Dataset.from_dict(
        {"premise": ["A dog runs."] * 2, "hypothesis": ["It moves."] * 2, "label": [1, -1]}
    )
    hub = hub.cast_column(
        "label", datasets.ClassLabel(names=["entailment", "neutral", "contradiction"])
    )
    for source in (tmp_path, hub):
        with pytest.warns(TomlensWarning, match="1 row with no label"):
            (question,) = read_benchmark("snli", source)
        assert (question.options, question.answer) == (("yes", "maybe", "no"), "maybe")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("fantom", {}, "no pinned source"), ("tomi", {"compat": True}, "Its options are: split")],
)
def test_bad_input(name, options, message):
    with pytest.raises(TomlensError, match=message):
        read_benchmark(name, **options)


def test_a_parquet_file_of_the_hub_reads_as_its_data_set(tmp_path):
    hub = datasets.Dataset.from_dict({"sentence": ["Al runs.", "Al run."], "label": [1, 0]})
    hub = hub.cast_column("label", datasets.ClassLabel(names=["unacceptable", "acceptable"]))
    hub.to_parquet(path := tmp_path / "validation.parquet")
    assert [q.answer for q in read_benchmark("cola", path)] == ["yes", "no"]
    assert list(read_benchmark("cola", path)) == list(read_benchmark("cola", hub))
