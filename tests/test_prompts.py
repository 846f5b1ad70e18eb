from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from smart_solver.errors import InputError
from smart_solver.puzzle import Puzzle
from smart_solver.solvers.routed.experts import expert_prompts
from smart_solver.solvers.routed.router import router_prompts
from smart_solver.solvers.t5.prompts import Prompter
from smart_solver.solvers.t5.spelling import Speller
from tests.random_models import t5_tokenizer

PUZZLE = Puzzle(source="s", id="1", group="1", question="How many stars?", options=("3", "4", "none"))


@pytest.fixture(scope="module", params=["built", pytest.param("google/flan-t5-small", marks=pytest.mark.hub)])
def tokenizer(request):
    return (
        t5_tokenizer(["How many stars"]) if request.param == "built" else AutoTokenizer.from_pretrained(request.param)
    )


@pytest.fixture(scope="module")
def prompter(tokenizer):
    return Prompter(tokenizer, tokenizer, prompt_tokens=512)


@pytest.mark.parametrize(
    ("text", "read"),
    [
        ("a < b", "a less than b"),
        (r"\frac{1}{2}", "1/2"),
        (r"\frac{a+1}{2}", "(a+1)/2"),
        ("1½", "1 1/2"),
        ("2³", "2 to the power 3"),
        ("6÷2×3−1", "6 divided by 2 times 3-1"),
        ("√π ≤ 2", "square root of pi at most 2"),
        ("★", "black star"),
    ],
)
def test_missing_characters_keep_their_meaning(tokenizer, text, read):
    assert tokenizer.decode(tokenizer.encode(Speller(tokenizer)(text), add_special_tokens=False)) == read


@given(st.lists(st.text("12<>{}()\\^~÷×−≤≥√π½² ★☆é", max_size=4) | st.text(max_size=4), min_size=2, max_size=9))
def test_distinct_options_stay_distinct_and_known(prompter, tokenizer, options):
    [example] = expert_prompts(prompter, "value", [replace(PUZZLE, options=tuple(options))], [""])
    assert len(set(map(tuple, example.answers))) == len(set(options))
    assert tokenizer.unk_token_id not in example.prompt


@pytest.mark.parametrize("control", ["</s>", "<extra_id_0>", "<pad>", "<image>", "\uff1c/s\uff1e"])
def test_control_strings_stay_text(prompter, tokenizer, control):
    puzzle = replace(PUZZLE, question=f"Is {control} here?", options=(control, "no"))
    [example], [routing] = (
        expert_prompts(prompter, "value", [puzzle], [f"A {control}."]),
        router_prompts(prompter, [puzzle]),
    )
    for ids in (example.prompt, example.question, example.answers[0], routing.prompt):
        assert not set(ids[:-1]) & set(tokenizer.all_special_ids)
        assert ids[-1] == tokenizer.eos_token_id


def test_of_a_long_prompt_only_the_caption_is_cut_and_the_cut_is_counted(prompter, tokenizer):
    caption = "stars " * 2000
    long, short, bare = expert_prompts(prompter, "key", [PUZZLE] * 3, [caption, "stars", ""])
    assert len(long.prompt) == 512
    assert tokenizer.decode(long.prompt).endswith("How many stars? Options: (A) 3 (B) 4 (C) none Answer:</s>")
    assert long.caption_tokens_cut == 2000 - (512 - (len(short.prompt) - 1))
    assert long.question == bare.question
    assert short.caption_tokens_cut == 0


def test_a_long_question_reaches_t5_whole_and_the_qformer_within_its_limit(prompter):
    [example] = expert_prompts(prompter, "key", [replace(PUZZLE, question="stars " * 700)], ["stars"])
    assert (len(example.question), example.caption_tokens_cut) == (512, 1)
    assert len(example.prompt) > 700
    with pytest.raises(InputError, match="4,096 tokens"):
        prompter.check([replace(PUZZLE, question="★" * 5000)])


def test_a_generated_value_is_given_in_the_puzzles_spelling_and_a_cut_is_recorded(prompter):
    [example] = expert_prompts(prompter, "value", [replace(PUZZLE, options=("2×3", "7"))], [""])
    assert prompter.read_value(example, [*example.answers[0], 0, 0]) == ("2×3", False)
    assert prompter.read_value(example, example.answers[1][:-1]) == ("7", True)
