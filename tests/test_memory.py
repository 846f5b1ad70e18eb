"""Memory looks after itself."""

import re
from dataclasses import replace

import pytest
import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from smart_solver.errors import StageError
from smart_solver.features.sam import Sam, SamEncoder
from smart_solver.features.vit import VisionEncoder
from smart_solver.presets import load_settings
from smart_solver.runs import Run
from smart_solver.runtime.memory import AdaptiveBatchSize
from smart_solver.solvers.routed.model import FusedInstructBlip, Inputs
from smart_solver.solvers.routed.parts import Parts, Vision
from smart_solver.solvers.t5.network import fuse_activation, share_attention_mask
from smart_solver.solvers.t5.ranking import Packed, log_likelihoods, packed_logits
from tests.checks import assert_same_answers, assert_same_weights, fit, lora_update
from tests.random_models import t5_config
from tests.sizes import FULL


def run_out():
    torch.empty(2**60, dtype=torch.uint8)


def limit(monkeypatch, owner, method, rows_of, most):
    """Makes the method run out of memory on more than `most` rows."""
    original = getattr(owner, method)

    def limited(self, *given, **named):
        if rows_of(*given) > most:
            run_out()
        return original(self, *given, **named)

    monkeypatch.setattr(owner, method, limited)


def limit_every_model(monkeypatch, most):
    limit(monkeypatch, SamEncoder, "tokens", len, most)
    limit(monkeypatch, VisionEncoder, "forward", len, most)
    limit(monkeypatch, FusedInstructBlip, "forward", lambda inputs: len(inputs.prompt_ids), most)
    generate = transformers.Qwen2_5_VLForConditionalGeneration.generate
    monkeypatch.setattr(
        transformers.Qwen2_5_VLForConditionalGeneration,
        "generate",
        lambda self, **named: run_out() if len(named["input_ids"]) > most else generate(self, **named),
    )


def test_a_batch_is_halved_until_it_fits_and_no_item_is_lost_or_repeated():
    def double(batch):
        yield 2 * batch[0]
        if len(batch) > 3 and 9 in batch:
            run_out()
        yield from (2 * item for item in batch[1:])

    assert list(AdaptiveBatchSize(8, "").map(double, range(20))) == list(range(0, 40, 2))
    with pytest.raises(StageError, match="at a batch of one: buy more"):
        list(AdaptiveBatchSize(8, "buy more").map(lambda _: run_out(), range(3)))
    with pytest.raises(RuntimeError, match="shapes"):
        list(AdaptiveBatchSize(8, "").map(lambda _: torch.ones(1, 2) @ torch.ones(3, 1), range(3)))


def test_every_stage_goes_on_in_smaller_batches_to_the_same_result(cli, tiny, tmp_path, monkeypatch):
    job = ["run", "paper", *tiny, "data.per_root=6", "train.dropout=false", "train.rate=1e-3", "train.lora_rate=1e-3"]
    cli(*job, "--out", tmp_path / "roomy", f"cache.dir={tmp_path}/roomy-cache")
    limit_every_model(monkeypatch, 1)

    said = cli(*job, "--out", tmp_path / "tight").stderr

    assert len(re.findall("going on with 1", said)) >= 6  # Captions, SAM, the ViT, both trainings, and answering.
    assert_same_weights(tmp_path / "tight", tmp_path / "roomy")
    assert_same_answers(tmp_path / "tight" / "predictions.jsonl", tmp_path / "roomy" / "predictions.jsonl", 1e-3)


def test_the_longest_batch_settles_the_size_before_the_first_step(routed, puzzles, tmp_path, monkeypatch):
    key, seen = routed().experts["key"], []
    train = [*puzzles[:15], replace(puzzles[15], question="Where is the ball? " * 50)]

    def tokens(inputs):
        seen.append(tuple(inputs.prompt_ids.shape))
        return inputs.prompt_ids.numel()

    limit(monkeypatch, FusedInstructBlip, "forward", tokens, 800)
    fit(key, train, [], Run(tmp_path / "run"))

    longest = max(length for _, length in seen)
    assert seen[:2] == [(4, longest), (2, longest)]
    assert [rows for rows, _ in seen[2:]] == [2] * 8


def test_running_out_in_the_middle_of_a_step_starts_that_step_again(routed, puzzles, tmp_path, monkeypatch):
    settings = ["train.dropout=false", "train.global_batch_size=8", "train.lora_rate=1e-2", "train.rate=1e-2"]
    fit(routed(*settings).experts["key"], puzzles[:16], [], Run(tmp_path / "roomy"))
    calls = iter(range(100))
    limit(monkeypatch, FusedInstructBlip, "forward", lambda _: next(calls) == 4, 0)  # The second step's second batch.

    fit(routed(*settings).experts["key"], puzzles[:16], [], Run(tmp_path / "tight"))

    roomy, tight = (lora_update(Run(tmp_path / name).load_weights("key")) for name in ("roomy", "tight"))
    assert next(calls) == 5 + 4
    assert (roomy - tight).norm() < 1e-3 * roomy.norm()


def test_only_a_batch_of_one_is_an_error(cli, tiny, tmp_path, monkeypatch):
    limit(monkeypatch, FusedInstructBlip, "forward", lambda _: 1, 0)
    said = cli("run", "paper", *tiny, "data.per_root=4", "--out", tmp_path / "run", code=1).stderr
    assert "out of memory: at a batch of one: set train.gradient_checkpointing=true" in said


class PeakMemory(TorchDispatchMode):
    """The most bytes that the tensors made inside it take at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        known = {StorageWeakRef(t.untyped_storage()) for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)}
        result = op(*args, **(kwargs or {}))
        made = {
            StorageWeakRef(s): s.nbytes()
            for s in (t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t))
        }
        if new := {storage: size for storage, size in made.items() if storage not in known and size > 2**20}:
            self._live = {storage: size for storage, size in self._live.items() if not storage.expired()} | new
            self.peak = max(self.peak, sum(self._live.values()))
        return result


def test_the_shared_mask_trains_as_stock_attention_does_in_bf16(models):
    ids = torch.randint(3, 50, (2, 9), generator=torch.Generator().manual_seed(0))
    mask = torch.tensor([[1] * 9, [1] * 5 + [0] * 4])

    def gradient(shares, dtype):
        t5 = transformers.T5ForConditionalGeneration.from_pretrained(models / "t5").requires_grad_(False)
        weight = t5.encoder.block[0].layer[0].SelfAttention.q.weight.requires_grad_()
        if shares:
            share_attention_mask(t5)
        with torch.autocast("cpu", enabled=dtype == "bf16"):
            t5(ids, mask, labels=ids[:, :3].contiguous()).loss.backward()
        return weight.grad

    exact = gradient(False, "fp32")
    ours, stock = ((gradient(shares, "bf16") - exact).norm() for shares in (True, False))
    assert 0 < ours < 2 * stock


@pytest.mark.integration
def test_the_papers_training_takes_under_36_gib_at_512_tokens(monkeypatch):
    """Counted on fake tensors, with the attention and dropout kernels that keep what CUDA's keep."""
    attend, paper = torch.nn.functional.scaled_dot_product_attention, load_settings("paper")
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: attend(*a, **k | {"dropout_p": 0})
    )
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, p, *_: torch.native_dropout(x, p, True)[0])
    sizes = transformers.InstructBlipConfig(qformer_config=FULL.qformer, text_config=t5_config(0, FULL.t5))
    fuse_activation(sizes.text_config)
    with torch.device("meta"):
        whole = transformers.InstructBlipForConditionalGeneration._from_config(sizes, dtype=torch.bfloat16)
        share_attention_mask(whole.language_model)
        parts = Parts(
            whole.language_model, Vision(None, 224, whole.query_tokens, whole.qformer, whole.language_projection, 1.0)
        )
        model = FusedInstructBlip(parts, paper.solver, sam_width=256).train()
    weights = sum(tensor.nbytes for each in (model, whole.vision_model) for tensor in each.parameters())
    trained, rows = sum(tensor.nbytes for tensor in model.trained("key").values()), paper.train.batch_size

    with FakeTensorMode(allow_non_fake_inputs=True):
        model.to_empty(device="cpu")
        question, prompt, target = (torch.ones(rows, length, dtype=torch.long) for length in (128, 512, 16))
        sam = Sam(torch.ones(rows, 256, 256, dtype=torch.float16), torch.ones(rows, 256, dtype=torch.long))
        inputs = Inputs(torch.ones(rows, 257, 1408, dtype=torch.bfloat16), sam, question, question, prompt, prompt)
        with PeakMemory() as memory:
            with torch.autocast("cpu", torch.bfloat16):
                logits = packed_logits(model.t5, model(inputs), targets := Packed(target, 0 * target, 1))
            log_likelihoods(logits, targets).sum().backward()

    gib = (weights + 3 * trained + memory.peak) / 2**30  # AdamW's two moments, and an earlier batch's gradients.
    print(f"{gib:.1f} GiB at a batch of {rows}, of which {weights / 2**30:.1f} are weights")
    assert rows == 16 and 25 < gib < 36
