"""The verdicts of a merge, a search and a refinement: their order, and their look on every page."""

RANKED_LOOKS = ("good", "caution", "poor")
"""The classes that the style sheets show in green, amber and red."""

LOOKS = {
    "verdict": {"good": "good", "caution": "caution", "poor": "poor"},
    "search": {"solved": "good", "partial": "caution", "not solved": "poor"},
    "fit": {"good": "good", "poor": "poor", "none": "poor"},
}
"""The words of each kind of verdict, from the best to the worst, with their looks."""


def fit_words(fit: str) -> str:
    """Returns the verdict on a refinement as it is shown, such as "poor fit"."""
    return "no fit" if fit == "none" else f"{fit} fit"
