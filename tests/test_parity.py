"""The paper's path, proved against stock transformers on tiny random models."""

import copy
from dataclasses import replace

import pytest
import torch
import transformers
from PIL import Image

from smart_solver.features.pixels import load_pixels
from smart_solver.features.sam import Sam, SamEncoder
from smart_solver.runtime.pictures import prepare_picture
from smart_solver.solvers.routed.model import Inputs
from smart_solver.solvers.routed.router import router_prompts
from smart_solver.solvers.t5.ranking import log_likelihoods, pack
from tests.checks import randomise_lora

QUESTIONS = ["Where is the ball?", "How many centimetres long is the ribbon? Which box holds the ball?"]
TARGETS = [[7, 9, 1], [12, 30, 1]]


def pixels(puzzle):
    return load_pixels(lambda: prepare_picture(puzzle.picture, 56, crop=False))


@pytest.fixture
def stock(models):
    return transformers.InstructBlipForConditionalGeneration.from_pretrained(models / "instructblip")


@pytest.fixture
def stock_inputs(models, puzzles):
    processor = transformers.InstructBlipProcessor.from_pretrained(models / "instructblip")
    pictures = [prepare_picture(puzzle.picture, 56, crop=False) for puzzle in (puzzles[0], puzzles[-1])]
    return processor(images=pictures, text=QUESTIONS, padding=True, return_tensors="pt")


def our_encoding(expert, stock_inputs, pictured, sam=None):
    tokens = expert.vit.encoder(torch.stack([pixels(puzzle) for puzzle in pictured]))
    question = stock_inputs.qformer_input_ids, stock_inputs.qformer_attention_mask
    prompt = stock_inputs.input_ids[:, 4:], stock_inputs.attention_mask[:, 4:]  # Past the four picture slots.
    expert.model.use(expert.name)
    return expert.model(Inputs(tokens, sam and Sam(*sam), *question, *prompt))


def our_logits(expert, *given):
    return expert.logits(our_encoding(expert, *given), pack([[target] for target in TARGETS], "cpu"))


@pytest.mark.parametrize("expert", ["key", "value"])
def test_without_sam_and_with_fresh_lora_the_logits_are_stock(routed, stock, stock_inputs, puzzles, expert):
    expert = routed("sam.enabled=false").experts[expert]
    expected = stock(**stock_inputs, labels=torch.tensor(TARGETS)).logits

    ours = our_logits(expert, stock_inputs, [puzzles[0], puzzles[-1]])
    other_pictures = our_logits(expert, stock_inputs, [puzzles[-1], puzzles[0]])

    assert (ours - expected).abs().max() < 1e-5
    assert (other_pictures - expected).abs().max() > 1e-3


def test_with_sam_and_lora_it_is_the_stock_qformer_and_a_merged_t5(routed, stock, stock_inputs, puzzles):
    solver, pictured = routed(), [puzzles[0], puzzles[-1]]
    randomise_lora(solver.experts["key"])
    randomise_lora(expert := solver.experts["value"])
    weights = {name: tensor.detach() for name, tensor in expert.trained.items()}
    sam_tokens, sam_mask = solver.features.read_sam(pictured)

    t5 = copy.deepcopy(stock.language_model)
    for name, layer in t5.named_modules():
        if name.endswith((".q", ".v")):
            layer.weight.data += 32 / 16 * weights[f"t5.{name}.lora_B.weight"] @ weights[f"t5.{name}.lora_A.weight"]
    sam = sam_tokens.float() @ weights["connector.sam_projection.weight"].T + weights["connector.sam_projection.bias"]
    joined = torch.cat([stock.vision_model(stock_inputs.pixel_values).last_hidden_state, sam], dim=1)
    queries = stock.qformer(
        input_ids=stock_inputs.qformer_input_ids,
        attention_mask=torch.cat([torch.ones(2, 4, dtype=torch.long), stock_inputs.qformer_attention_mask], dim=1),
        query_embeds=stock.query_tokens.expand(2, -1, -1),
        encoder_hidden_states=joined,
    ).last_hidden_state[:, :4]
    embeddings = torch.cat([stock.language_projection(queries), t5.shared(stock_inputs.input_ids[:, 4:])], dim=1)
    expected = t5(inputs_embeds=embeddings, attention_mask=stock_inputs.attention_mask, labels=torch.tensor(TARGETS))

    assert (our_logits(expert, stock_inputs, pictured, (sam_tokens, sam_mask)) - expected.logits).abs().max() < 1e-5
    without_sam = our_logits(expert, stock_inputs, pictured)
    assert (without_sam - expected.logits).abs().max() > 1e-3
    masked = our_logits(expert, stock_inputs, pictured, (sam_tokens, 0 * sam_mask))
    assert (masked - without_sam).abs().max() < 1e-5


def test_packed_options_score_as_separate_passes(routed, stock, stock_inputs, puzzles):
    expert, answers = (
        routed("sam.enabled=false").experts["key"],
        [[[7, 9, 1], [1], [12, 12, 12, 40, 1]], [[30, 1], [7, 9, 1]]],
    )
    packed = pack(answers, "cpu")

    scores = log_likelihoods(
        expert.logits(our_encoding(expert, stock_inputs, [puzzles[0], puzzles[-1]]), packed), packed
    )

    for row, options in enumerate(answers):
        alone = {name: value[row : row + 1] for name, value in stock_inputs.items()}
        expected = [-len(ids) * stock(**alone, labels=torch.tensor([ids])).loss.item() for ids in options]
        assert scores[row, : len(options)].tolist() == pytest.approx(expected, abs=2e-5)
    assert scores[1, 2] == -torch.inf


def test_the_routers_one_position_scores_as_whole_answers_of_one_token(routed, puzzles):
    solver = routed("sam.enabled=false")
    key = solver.experts["key"]
    batch = key.load(router_prompts(key.prompter, [puzzles[0], puzzles[-1]]))
    letters = [replace(example, answers=[answer[:1] for answer in example.answers]) for example in batch.examples]
    torch.testing.assert_close(
        torch.stack(list(solver.zero_shot_router.rank_skills(batch))), key.rank(letters, key.encode(batch))[0]
    )


def test_the_assembled_model_keeps_t5s_own_output_head(routed, stock):
    t5 = routed("solver.instructblip=null").experts["key"].t5
    assert torch.equal(t5.lm_head.weight.cpu(), stock.language_model.lm_head.weight)
    assert not torch.equal(t5.lm_head.weight, t5.shared.weight)


def test_sam_tokens_are_stock_embeddings_pooled(perceive, models, puzzles):
    features = perceive("captions.enabled=false", "sam.batch_size=3")
    features.fill()
    stock = transformers.SamModel.from_pretrained(models / "sam")
    square = {"size": {"longest_edge": 128}, "pad_size": {"height": 128, "width": 128}}
    processor = transformers.SamImageProcessor(**square)

    tokens = features.read_sam(puzzles)[0].float()

    for row in (0, -1):
        values = processor(prepare_picture(puzzles[row].picture, 128, crop=False), return_tensors="pt").pixel_values
        expected = torch.nn.functional.avg_pool2d(stock.get_image_embeddings(values), 4)[0].flatten(1).T
        torch.testing.assert_close(tokens[row], expected, atol=1e-3, rtol=1e-3)
    assert (tokens[0] - tokens[-1]).abs().max() > 0.05


def test_a_smaller_sam_keeps_its_position_tables(open_solver):
    full, small = (open_solver(f"sam.picture_size={size}") for size in (128, 64))
    before, after = (SamEncoder(each.settings, each.machine).network.model.vision_encoder for each in (full, small))

    pooled = torch.nn.functional.avg_pool2d(before.pos_embed.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
    assert torch.cosine_similarity(after.pos_embed.flatten(), pooled.flatten(), dim=0) > 0.8
    old, new = before.layers[1].attn.rel_pos_h, after.layers[1].attn.rel_pos_h
    assert len(new) == 7
    torch.testing.assert_close(new[3], old[7])  # The middle row is the offset of zero.
    assert torch.equal(after.layers[0].attn.rel_pos_h, before.layers[0].attn.rel_pos_h)


def test_pixels_are_what_the_stock_processor_makes_of_a_square_picture(routed, models, stock, puzzles):
    processor = transformers.AutoImageProcessor.from_pretrained(models / "instructblip")
    values = processor(Image.open(puzzles[0].picture), return_tensors="pt").pixel_values
    ours = routed("sam.enabled=false").vit.encoder(pixels(puzzles[0])[None])
    torch.testing.assert_close(ours.cpu(), stock.vision_model(values).last_hidden_state, atol=0.05, rtol=0)
