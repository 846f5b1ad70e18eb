"""One puzzle's samples, and the prediction that they add up to."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from smart_solver.chat.conversation import Reply
from smart_solver.evaluation.naming import Unread
from smart_solver.evaluation.values import same_value
from smart_solver.puzzle import Prediction, Puzzle


@dataclass
class Sample:
    """One attempt at a puzzle, which may give `probabilities` or an open `answer`.

    The last of its `turns` is read; those before made the tool's `calls`. If it gives no answer, a `follow_up` is read
    too. `unread` says why each reply that came whole gave none.
    """

    turns: Sequence[Reply]
    probabilities: Sequence[float] = ()
    answer: str | None = None
    follow_up: Reply | None = None
    calls: Sequence[dict[str, Any]] = ()
    unread: list[Unread] = field(default_factory=list)
    vote: int | None = None


class Ballot:
    """It may take up to `most` samples. A vote is an option's index, or an index into `answers`."""

    def __init__(self, puzzle: Puzzle, most: int, caption_trace: dict[str, Any]) -> None:
        self.puzzle = puzzle
        self.most = most
        self.caption_trace = caption_trace
        self.samples: list[Sample] = []
        self.answers: list[str] = []
        self.tally = Counter[int]()

    @property
    def needed(self) -> int:
        """The samples that must be taken whatever they say, so they can be asked for at once. 0 when it is decided."""
        first, second, *_ = [*sorted(self.tally.values(), reverse=True), 0, 0]
        left = self.most - len(self.samples)
        return max(0, min(left, (left - (first - second)) // 2 + 1))

    def add(self, sample: Sample) -> None:
        """Open answers that are equal as mathematics are votes for the first of them."""
        self.samples.append(sample)
        if sample.probabilities:
            sample.vote = sample.probabilities.index(max(sample.probabilities))
        elif sample.answer:
            answer = next((known for known in self.answers if same_value(sample.answer, known)), sample.answer)
            if answer not in self.answers:
                self.answers.append(answer)
            sample.vote = self.answers.index(answer)
        else:
            return
        self.tally[sample.vote] += 1

    def prediction(self, mode: str) -> Prediction:
        """Ties go to the option with the more probability over all samples, and then to the first."""
        puzzle = self.puzzle
        votes = [self.tally[at] for at in range(len(puzzle.options or self.answers))]
        sums = list(map(sum, zip(*(each.probabilities for each in self.samples if each.probabilities), strict=True)))
        winner = None
        shown = self.samples[-1]
        if self.tally:
            winner = max(range(len(votes)), key=lambda at: (votes[at], sums[at] if sums else 0))
            shown = next(sample for sample in self.samples if sample.vote == winner)
        replies = [reply for sample in self.samples for reply in (*sample.turns, sample.follow_up) if reply]
        failures = [reply.failure for reply in replies if reply.failure]
        unread = [cause.value for sample in self.samples for cause in sample.unread]
        trace = {
            "rule": "vote" if len(self.samples) > 1 else mode,
            "reasoning": "\n\n".join(reply.whole for reply in shown.turns if reply.whole),
            "reasoning_cut": shown.turns[-1].cut,
            "samples": len(self.samples),
            "votes": votes,
            "requests": len(replies),
            "prompt_tokens": sum(reply.prompt_tokens for reply in replies),
            "completion_tokens": sum(reply.completion_tokens for reply in replies),
            "replies_cut": sum(reply.cut for reply in replies),
            "replies_unread": len(unread),
            "replies_failed": len(failures),
            "failures": failures,
        } | self.caption_trace
        if unread:
            trace["unread"] = unread
        if calls := [{"sample": at} | call for at, sample in enumerate(self.samples, 1) for call in sample.calls]:
            trace["calls"] = calls
        if not puzzle.options:
            trace["answers"] = self.answers
            answer = None if winner is None else self.answers[winner]
            return Prediction(source=puzzle.source, id=puzzle.id, choice=None, generated=answer, trace=trace)
        shares = [count / sum(votes) for count in votes] if sum(votes) > 1 else sums
        return Prediction(source=puzzle.source, id=puzzle.id, choice=winner, probabilities=tuple(shares), trace=trace)

    def fault(self) -> str | None:
        """Why it has no vote, if so."""
        if self.tally:
            return None
        sample = self.samples[0]
        reply = sample.turns[-1]
        if failure := (sample.follow_up or reply).failure:
            return failure
        if reply.cut:
            return "cut with no answer; raise solver.max_tokens or solver.server.context, or set solver.thinking_budget"
        if reply.calls:
            return "the model went on calling the tool past solver.python.calls, and gave no answer"
        if not reply.text:
            return "the reply is wholly in its thoughts (`reasoning_content`); check the server's reasoning parser"
        advice = "see solver.template and solver.answer_pattern"
        return f"no answer could be read from {reply.text[-120:]!r} ({sample.unread[0]}); {advice}"
