from dataclasses import replace

import pytest
import torch

from smart_solver.errors import InputError
from smart_solver.prompts import ROUTER_SKILLS
from smart_solver.puzzle import Skill
from smart_solver.solvers.routed import RoutedSolver


def probabilities(predictions):
    return [share for prediction in predictions for share in prediction.probabilities]


@pytest.mark.parametrize("routing", ["zero-shot", "key", "value", "true-skill"])
def test_unlike_puzzles_score_together_as_they_do_alone(build_experts, puzzles, routing):
    mixed = [
        replace(puzzles[0], question="Where is the ball? " * 20),
        replace(puzzles[-1], options=("1", "two words")),
        replace(puzzles[1], picture=None),
        replace(puzzles[-2], options=tuple("123456789")),
    ]
    solver = RoutedSolver(build_experts("captions.enabled=true", puzzles=mixed), routing)

    together, alone = solver.solve(mixed), [solver.solve([puzzle])[0] for puzzle in mixed]

    assert probabilities(together) == pytest.approx(probabilities(alone), abs=1e-5)
    assert [(p.id, p.choice, p.generated, p.trace) for p in together] == [
        (p.id, p.choice, p.generated, p.trace) for p in alone
    ]
    assert [len(p.probabilities) for p in together] == [5, 2, 5, 9]
    assert [sum(p.probabilities) for p in together] == pytest.approx([1] * 4)
    assert ["caption" in p.trace for p in together] == [True, True, False, True]


@pytest.mark.parametrize("routing", ["key", "value"])
def test_a_repeated_option_is_never_chosen_over_its_first(build_experts, puzzles, routing):
    [prediction] = RoutedSolver(build_experts(), routing).solve([replace(puzzles[0], options=("4", "4", "5", "4"))])
    assert prediction.probabilities[1] == prediction.probabilities[3] == 0
    assert sum(prediction.probabilities) == pytest.approx(1)


def test_the_router_is_the_key_model_and_its_skill_picks_the_model(build_experts, puzzles, monkeypatch):
    experts = build_experts()
    rank, wanted = experts.model.rank_first_tokens, [Skill.ALGEBRA, Skill.PATH]

    def favour_the_wanted(encoded, answers):
        scores = rank(encoded, answers)
        assert experts.model.expert == "key"
        scores[0, list(ROUTER_SKILLS).index(wanted.pop(0))] = 1
        return scores

    monkeypatch.setattr(experts.model, "rank_first_tokens", favour_the_wanted)
    solver = RoutedSolver(experts, "zero-shot")
    [algebra], [path] = solver.solve(puzzles[:1]), solver.solve(puzzles[:1])

    assert (algebra.trace["routed_skill"], algebra.trace["route"]) == ("algebra", "value")
    assert (path.trace["routed_skill"], path.trace["route"], path.generated) == ("path", "key", None)


def test_calibration_cancels_a_liking_for_one_letter(build_experts, puzzles, monkeypatch):
    def skills(calibrate, liking):
        experts = build_experts(f"solver.calibrate_router={calibrate}")
        rank, bonus = experts.model.rank_first_tokens, torch.eye(8, device=experts.device)[0] * liking
        monkeypatch.setattr(experts.model, "rank_first_tokens", lambda *given: rank(*given) + bonus)
        return [p.trace["routed_skill"] for p in RoutedSolver(experts, "zero-shot").solve(puzzles[::8])]

    assert set(skills(False, 30)) == {"counting"}
    assert skills(True, 30) == skills(True, 0) != skills(False, 30)


@pytest.mark.parametrize(("value", "rule"), [("9", "nearest"), ("ball", "rank")])
def test_the_nearest_rule_takes_a_number_and_otherwise_ranks(build_experts, puzzles, monkeypatch, value, rule):
    experts = build_experts()
    [[ids, _]] = [e.answers for e in experts.examples([replace(puzzles[0], options=(value, "x"))], "value")]
    monkeypatch.setattr(experts.model, "generate", lambda *_: torch.tensor([ids]))

    [prediction] = RoutedSolver(experts, "value").solve([replace(puzzles[0], options=("1", "20", "8"))])

    assert (prediction.generated, prediction.trace["rule"]) == (value, rule)
    assert prediction.choice == (2 if rule == "nearest" else torch.tensor(prediction.probabilities).argmax())


def test_the_vit_sees_each_picture_once_and_its_budget_changes_no_result(build_experts, puzzles, tmp_path):
    def solve(gigabytes):
        experts, seen = build_experts(f"cache.vit_gb={gigabytes}"), []
        experts.model.vit.register_forward_hook(lambda _, __, output: seen.append(len(output.last_hidden_state)))
        return probabilities(RoutedSolver(experts, "zero-shot").solve(puzzles)), sum(seen)

    picture_bytes = 17 * 32 * 4
    results, seen = zip(solve(0), solve(10.5 * picture_bytes / 1e9), solve(0), solve(1), solve(1), strict=True)

    assert seen == (40, 40, 30, 30, 0)
    for result in results[1:]:
        assert result == pytest.approx(results[0], abs=1e-5)


def test_the_two_models_share_the_backbone_and_own_the_rest(build_experts):
    model = build_experts().model
    key, value = ({id(tensor) for tensor in model.trained(name).values()} for name in ("key", "value"))
    frozen = [(name, tensor) for name, tensor in model.named_parameters() if id(tensor) not in key | value]
    assert len(key) == len(value) and not key & value
    assert all(name.startswith(("vit.", "t5.")) and not tensor.requires_grad for name, tensor in frozen)


@pytest.mark.parametrize("targets", ["[q,wi]", "[Attention.q]"])
def test_a_wrong_lora_target_is_refused(build_experts, targets):
    with pytest.raises(InputError, match="T5 has no layer called"):
        build_experts(f"solver.lora.targets={targets}")
