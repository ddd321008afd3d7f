import pytest

from jfmerge.report.notes import notes_of, warnings_of
from jfmerge.report.space_groups import groups_text, possible_groups, space_group_text

PAIR = ["P 41 21 2", "P 43 21 2"]
SEARCHED = ["P 4 2 2", "P 41 2 2", "P 42 21 2", *PAIR]


def search(verdict, doubts=(), solutions=()):
    found = [{"space_group": each} for each in solutions]
    return {"verdict": verdict, "space_groups": SEARCHED, "doubts": doubts, "solutions": found}


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ({"symmetry": {"candidates": PAIR}, "mr": None}, PAIR),
        ({"symmetry": {"candidates": PAIR}, "mr": search("not solved")}, PAIR),
        ({"symmetry": {"candidates": PAIR[:1]}, "mr": search("not solved")}, PAIR[:1]),
        ({"candidates": PAIR}, PAIR),
        ({"mr": search("not solved")}, PAIR),
        ({"mr": search("solved")}, PAIR[:1]),
        ({"mr": None}, PAIR[:1]),
        (
            {"mr": search("partial", ["rival_space_group"], ["P 41 2 2", PAIR[0], "P 4 2 2"])},
            [*PAIR, "P 41 2 2"],
        ),
    ],
)
def test_alternatives_stay_until_something_settles_the_group(parts, expected):
    assert possible_groups({"space_group": PAIR[0]} | parts) == expected


def test_groups_in_words():
    assert space_group_text({"status": "failed"}) == ""
    assert groups_text(PAIR[:1]) == "P 41 21 2"
    assert groups_text(PAIR, most=1) == "P 41 21 2 or P 43 21 2"
    assert groups_text(SEARCHED[:3]) == "P 4 2 2, P 41 2 2 or P 42 21 2"
    assert groups_text(SEARCHED, most=2) == "P 4 2 2 or 4 others"


def test_good_news_is_a_note():
    good, bad = ({"code": code, "message": ""} for code in ("anomalous_signal", "weak_frames"))
    summary = {"warnings": [good, bad]}
    assert (notes_of(summary), warnings_of(summary)) == ([good], [bad])
