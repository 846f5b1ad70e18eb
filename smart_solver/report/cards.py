"""The puzzle list as data: one card a puzzle, within a size that a browser opens at once.

The page's counts come from the values that the list is filtered by, so a count is what its link lists.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import msgspec
from jinja2.utils import htmlsafe_json_dumps

from smart_solver.evaluation import metrics
from smart_solver.evaluation.changed import LABELS, changes_of, is_blind
from smart_solver.evaluation.pairing import MISSING, Pair, pair
from smart_solver.puzzle import IN_PICTURE, LETTERS, Prediction, Puzzle
from smart_solver.report.facts import Origin
from smart_solver.report.thumbnails import call_thumbnails, thumbnails

MOST_CARDS = 10_000
TEXT_SHARE = 0.4
"""Of the budget, at most. The pictures get all that the texts leave."""
SHORTEST_TEXT = 8
NOTES = {
    "rationale": "Rationale",
    "reasoning": "Reply",
    "caption": "Caption",
    "pairs": "Questions and answers about the picture",
}
FILTERS: dict[str, tuple[str, dict[str, str]]] = {
    "result": ("Result", {"wrong": "wrong", "right": "right", "answered": "answered", "unanswered": "unanswered"}),
    "versus": (
        "The two runs",
        {
            "differ": "answer differently",
            "gained": "only this one is right",
            "lost": "only the other is right",
            "both": "both are right",
            "neither": "neither is right",
        },
    ),
    "skill": ("Skill", {}),
    "root": ("Root", {}),
    "tag": ("Tag", {}),
    "route": ("Route", {"right": "right model", "wrong": "wrong model"}),
    "named": ("Router said", {}),
    "flag": (
        "Marked",
        {
            "trained_on": "trained on",
            "no_caption": "no caption",
            "caption_cut": "caption cut",
            "rationale_cut": "rationale cut",
            "value_cut": "value cut",
            "replies_cut": "reply cut",
            "replies_unread": "reply unread",
            "replies_failed": "request failed",
            "calls_failed": "tool call failed",
        },
    ),
    "unread": ("Why unread", {}),
    "other_unread": ("Why the other is unread", {}),
}
"""By name in the address: its title, and its values' labels. One without labels takes its values from the data."""


class Entry(NamedTuple):
    """A puzzle, each run's answer to it with its flags, and the `values` of each filter that it matches."""

    puzzle: Puzzle
    pairs: Sequence[Pair]
    flags: list[list[str]]
    values: dict[str, list[str]]


class ToolCall(msgspec.Struct):
    sample: int = 1
    code: str = ""
    output: str = ""
    failed: bool = False
    pictures: list[str] = []


def entries(puzzles: Sequence[Puzzle], runs: Sequence[tuple[Sequence[Prediction], Origin]]) -> list[Entry]:
    """One for each puzzle, from one run or two. The filters speak of the first."""
    expects_captions = [_uses_captions(*run) for run in runs]
    found = []
    for pairs in zip(*(pair(puzzles, predictions) for predictions, _ in runs), strict=True):
        puzzle, answer = pairs[0]
        flags = [_flags(both, expects) for both, expects in zip(pairs, expects_captions, strict=True)]
        values = {by: list(groups_of(puzzle)) for by, groups_of in metrics.GROUPS_OF.items()} | {
            "result": [_result(puzzle, answer)],
            "flag": flags[0],
            "unread": metrics.why_unread(answer),
        }
        if puzzle.has_key and metrics.is_unanswered(puzzle, answer):  # It is also wrong, as in the score.
            values["result"].insert(0, "wrong")
        if "routed_skill" in answer.trace:
            values["named"] = [str(answer.trace["routed_skill"])]
        if route := metrics.route_of(puzzle, answer):
            values["route"] = [route]
        if len(pairs) > 1:
            values["versus"] = _versus(*pairs)
            values["other_unread"] = metrics.why_unread(pairs[1][1])
        if all(is_blind(each) for _, each in pairs):  # Its picture played no part, and need not exist.
            puzzle = replace(puzzle, picture=None)
        found.append(Entry(puzzle, pairs, flags, {name: own for name, own in values.items() if own}))
    return found


def card_data(entries: Sequence[Entry], names: Sequence[str], budget: int) -> bytes:
    """JSON that is safe inside a script element, of at most `budget` bytes. Past MOST_CARDS it holds an even sample."""
    count = min(len(entries), MOST_CARDS)
    shown = [entries[number * len(entries) // count] for number in range(count)]
    # Cards name their pictures by number, since puzzles can share one.
    paths = dict.fromkeys(entry.puzzle.picture for entry in shown if not entry.puzzle.text_only)
    numbers = {path: number for number, path in enumerate(filter(None, paths))}
    # Every answer's first picture comes before any second, so that a report that lacks room is fair to all.
    own_urls = (
        [url for call in _calls(answer) for url in call.pictures] for entry in shown for _, answer in entry.pairs
    )
    urls = list(dict.fromkeys(filter(None, chain(*zip_longest(*own_urls)))))
    url_numbers = {url: number for number, url in enumerate(urls)}
    cards = []
    for entry in shown:
        card = _fitted(entry, int(TEXT_SHARE * budget) // count, url_numbers)
        if entry.puzzle.picture and not entry.puzzle.text_only:
            card["picture"] = numbers[entry.puzzle.picture]
        cards.append(card)
    data = {"cards": cards, "total": len(entries), "runs": names, "filters": FILTERS, "letters": LETTERS}
    data["shown"] = call_thumbnails(urls, (budget - len(_json(data))) // 2)
    return _json(data | {"pictures": thumbnails(list(numbers), budget - len(_json(data)))})


def _uses_captions(predictions: Sequence[Prediction], origin: Origin) -> bool:
    is_asked = origin.settings.get("captions", {}).get("enabled")
    return bool(is_asked) or any("caption" in prediction.trace for prediction in predictions)


def _result(puzzle: Puzzle, answer: Prediction) -> str:
    """`right`, `wrong` or `unanswered`; or just `answered`, where the right answer is not known."""
    if metrics.is_unanswered(puzzle, answer):
        return "unanswered"
    if not puzzle.has_key:
        return "answered"
    return "right" if metrics.is_right(puzzle, answer) else "wrong"


def _flags(both: Pair, expects_caption: bool) -> list[str]:
    """What a reader should know before trusting this answer."""
    puzzle, answer = both
    if answer is MISSING:
        return []
    trace = answer.trace
    marked = {
        **trace,
        "no_caption": expects_caption and puzzle.picture and not puzzle.text_only and not trace.get("caption"),
        "caption_cut": trace.get("caption_cut") or trace.get("caption_tokens_dropped"),
        "replies_cut": metrics.trace_count(answer, "replies_cut"),
        "calls_failed": any(call.failed for call in _calls(answer)),
    }
    return [name for name in FILTERS["flag"][1] if marked.get(name)]


def _versus(own: Pair, other: Pair) -> list[str]:
    """Which of two runs is right, and whether their answers differ."""
    if metrics.is_right(*own):
        if metrics.is_right(*other):
            return ["both"]
        outcome = "gained"
    else:
        outcome = "lost" if metrics.is_right(*other) else "neither"
    return [outcome] if metrics.answer_text(*own) == metrics.answer_text(*other) else [outcome, "differ"]


def _calls(answer: Prediction) -> list[ToolCall]:
    """A trace may be anyone's, and one of another form has none."""
    try:
        return msgspec.convert(answer.trace.get("calls", []), list[ToolCall])
    except (msgspec.ValidationError, UnicodeError):
        return []


def _json(data: object) -> bytes:
    return htmlsafe_json_dumps(data, separators=(",", ":"), ensure_ascii=False).encode(errors="replace")


def _fitted(entry: Entry, room: int, url_numbers: Mapping[str, int]) -> dict[str, Any]:
    """The card, with its longest texts shortened until it fits."""
    longest = room
    while True:
        card = _card(entry, longest, url_numbers)
        if longest <= SHORTEST_TEXT or len(_json(card)) <= room:
            return card
        longest = longest * 4 // 5


def _card(entry: Entry, longest: int, url_numbers: Mapping[str, int]) -> dict[str, Any]:
    puzzle = entry.puzzle

    def clip(value: object) -> str:
        """Keeps both ends, since a reply's answer is at its end."""
        text = str(value)
        return text if len(text) <= longest else f"{text[: longest // 2]} […] {text[-longest // 2 :]}"

    def answer_data(asked: Puzzle, answer: Prediction, flags: list[str]) -> dict[str, Any]:
        result = _result(asked, answer)
        failures = answer.trace.get("failures")
        notes = {"Why a request failed": "\n".join(map(str, failures)) if isinstance(failures, list) else failures}
        notes |= {title: answer.trace.get(key) for key, title in NOTES.items()}
        if asked.options != puzzle.options and answer is not MISSING:  # The card lists the first run's options.
            chosen = metrics.answer_text(asked, answer)
            choice = puzzle.options.index(chosen) if chosen in puzzle.options else None
            notes["Its options"] = " · ".join(asked.options)
            answer = replace(answer, choice=choice, probabilities=(), generated=answer.generated or chosen)
        calls = _calls(answer)
        shown = {
            "result": result,
            "choice": answer.choice,
            "probabilities": [round(probability, 3) for probability in answer.probabilities[: len(puzzle.options)]],
            "generated": clip(answer.generated or ""),
            "how": clip(_how(answer)),
            "route": metrics.route_of(puzzle, answer),
            "flags": flags,
            "unread": metrics.why_unread(answer),
            "notes": [[title, clip(text)] for title, text in notes.items() if text],
            # Shorter texts also mean fewer calls, so that any number of them fits.
            "calls": list(map(call_data, calls[: max(1, longest // SHORTEST_TEXT)])),
            "called": len(calls) or None,
        }
        return {name: value for name, value in shown.items() if value not in (None, "", [])}

    def call_data(call: ToolCall) -> dict[str, Any]:
        pictures = [url_numbers[url] for url in call.pictures[:longest] if url]
        return msgspec.structs.asdict(call) | {
            "code": clip(call.code),
            "output": clip(call.output),
            "pictures": pictures,
        }

    question = "" if puzzle.question == IN_PICTURE else puzzle.question
    return {
        "id": puzzle.id,
        "question": clip(f"{puzzle.context}\n{question}".strip()),
        "options": list(map(clip, puzzle.options)),
        "key": puzzle.answer if puzzle.options else puzzle.answer_text and clip(puzzle.answer_text),
        "note": ["Reference rationale", clip(puzzle.rationale)] if puzzle.rationale else None,
        "file": puzzle.picture and clip(puzzle.picture.name),
        "values": entry.values,
        "answers": [answer_data(*both, flags) for both, flags in zip(entry.pairs, entry.flags, strict=True)],
    }


def _how(answer: Prediction) -> str:
    phrases = {"routed_skill": "router said {}", "route": "{} model", "rule": "rule: {}"}
    said = [phrase.format(answer.trace[key]) for key, phrase in phrases.items() if answer.trace.get(key)]
    return " · ".join(said + [LABELS.get(change, change) for change in changes_of(answer)])
