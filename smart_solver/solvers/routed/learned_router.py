"""The learned router: logistic regression on the frozen T5 encoder's reading of the question."""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from smart_solver.puzzle import Puzzle, Skill
from smart_solver.runtime.memory import AdaptiveBatchSize
from smart_solver.solvers.routed.experts import Expert
from smart_solver.solvers.routed.router import route_trace
from smart_solver.solvers.t5.ranking import pad

QUESTIONS_A_ROOT, MOST_QUESTIONS = 10, 10_000
"""A root's instances share their wording, so more of them add little."""
QUESTION_TOKENS = 512
PENALTY = 0.1
"""Of L2."""
SKILLS = list(Skill)


class LearnedRouter:
    """`weights` has the training questions' `centre` [width], and a linear layer each for `route` and `skill`."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.weights = weights

    @classmethod
    def fit(cls, states: Tensor, skills: Sequence[Skill]) -> Self:
        """From `question_states` [puzzles, width]. The skills must include some of each model's."""
        centre = states.mean(0)
        features = functional.normalize(states - centre)
        route = _regression(features, [int(skill.expert == "value") for skill in skills], 2)
        skill = _regression(features, list(map(SKILLS.index, skills)), len(SKILLS))
        return cls({"centre": centre, "route": route, "skill": skill})

    def route(self, states: Tensor) -> list[dict[str, Any]]:
        """For each puzzle's trace. The skill that is named is the likeliest of the chosen model's."""
        features = functional.normalize(states - self.weights["centre"])
        routes, skills = (features @ self.weights[n][:, :-1].T + self.weights[n][:, -1] for n in ("route", "skill"))
        of_value = routes.softmax(1)[:, 1]
        is_other = torch.tensor([skill.expert == "value" for skill in SKILLS]) != (of_value > 0.5)[:, None]
        named = skills.masked_fill(is_other, -torch.inf).argmax(1)
        return [route_trace(SKILLS[at], share) for at, share in zip(named.tolist(), of_value.tolist(), strict=True)]


@torch.no_grad()
def question_states(expert: Expert, puzzles: Sequence[Puzzle], batches: AdaptiveBatchSize) -> Tensor:
    """[puzzles, width], on the CPU: the mean of T5's encoder states over each question, with LoRA off."""
    prompter, t5 = expert.prompter, expert.model.t5
    encoded = prompter.encode([prompter.spell(puzzle.question) for puzzle in puzzles])
    questions = [(*ids[:QUESTION_TOKENS], *prompter.end) for ids in encoded]

    def means(some: Sequence[Sequence[int]]) -> Tensor:
        ids, mask = pad(some, expert.machine.device)
        states: Tensor = t5.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state.float()
        return ((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).cpu()

    distinct = sorted(dict.fromkeys(questions), key=len)
    with t5.disable_adapter(), expert.machine.autocast():
        found = dict(zip(distinct, batches.map(means, distinct), strict=True))
    return torch.stack([found[question] for question in questions])


def training_sample(puzzles: Sequence[Puzzle], seed: int) -> list[Puzzle]:
    """A few puzzles of each root that have a skill, or none unless both models have some."""
    roots = defaultdict(list)
    rng = random.Random(seed)
    for puzzle in puzzles:
        if puzzle.skill:
            roots[puzzle.source, puzzle.group, puzzle.skill].append(puzzle)
    sample = [puzzle for own in roots.values() for puzzle in rng.sample(own, min(len(own), QUESTIONS_A_ROOT))]
    sample = rng.sample(sample, min(len(sample), MOST_QUESTIONS))
    return sample if len({puzzle.skill.expert for puzzle in sample if puzzle.skill}) == 2 else []


def _regression(features: Tensor, labels: Sequence[int], classes: int) -> Tensor:
    """[classes, width + 1]: each class's weights and then its bias, which is -inf for one that has no example."""
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(alpha=PENALTY, class_weight="balanced", max_iter=1000).fit(features.numpy(), labels)
    fitted = torch.cat([torch.tensor(model.coef_), torch.tensor(model.intercept_)[:, None]], dim=1).float()
    layer = torch.zeros(classes, fitted.shape[1])
    layer[:, -1] = -torch.inf
    # For two classes scikit-learn has one row: the second's log-odds against the first.
    layer[model.classes_] = torch.cat([torch.zeros_like(fitted), fitted]) if len(model.classes_) == 2 else fitted
    return layer
