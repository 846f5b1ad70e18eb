"""Captions and SAM tokens. Every rival starts from the picture's file."""

import copy
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, SamImageProcessor, SamModel

from benchmarks.bench import Bench
from benchmarks.timing import Rival, count_flops, now, race
from smart_solver.chat.conversation import LazyPicture
from smart_solver.chat.local import LocalChat
from smart_solver.errors import StageError
from smart_solver.features.captions import Captions, caption_turns, lazy_pictures
from smart_solver.features.sam import SamEncoder
from smart_solver.runtime import hub
from smart_solver.runtime.pictures import prepare_picture
from smart_solver.runtime.prefetch import chunks
from tests.stock_chat import Tokens, stock_conversations

OURS, ALONE, BATCHED = "smart-solver", "Stock, one at a time", "Stock, in a batch (timed once)"


def captions(bench: Bench) -> None:
    """Beside stock transformers at equal precision, or else beside the peers, whose ratios are then to the first."""
    settings, sizes = bench.settings.captions, bench.sizes
    chat, turns = LocalChat(settings.model, bench.machine, settings.batch_size), caption_turns(settings)
    pictures = lazy_pictures(bench.pictures(sizes.captions), bench.settings)
    said: dict[str, list[list[Tokens]]] = {}
    written: dict[str, int] = {}
    steps: dict[int, list[float]] = defaultdict(list)

    def ours(some: list[LazyPicture]) -> None:
        with _timing_steps(chat.model, steps):
            said[OURS] = [[reply.tokens for reply in replies] for _, replies in sorted(chat.converse(some, turns))]
        written[OURS] = sum(len(reply) for replies in said[OURS] for reply in replies)

    def stock(name: str, some: list[LazyPicture], size: int) -> None:
        batches = ([picture() for picture in batch] for batch in chunks(some, size))
        said[name] = [row for batch in batches for row in stock_conversations(model, chat.processor, batch, turns)]
        written[name] = sum(len(reply) for replies in said[name] for reply in replies)

    def peer(url: str) -> None:
        written[url] = _served_captions(bench, url)

    def notes() -> str:
        tokens = (f"{r.name} {written[r.name] / r.items * r.rate:.1f}" for r in (*rivals, fast))
        equal = (
            f"{name}: {sum(a == b for a, b in zip(said[OURS], own, strict=False))} of {len(own)} have our tokens."
            for name, own in said.items()
            if name != OURS
        )
        speeds = f"Tokens a second: {'; '.join(tokens)}."
        return " ".join([bench.share(flops, fast.rate), speeds, *equal, _step_beside_products(chat.model, steps)])

    flops = count_flops(lambda: ours(pictures[: sizes.alone])) / sizes.alone  # Also the warm-up.
    fast = Rival(OURS, len(pictures), lambda: ours(pictures))
    if not (rivals := [Rival(url, len(pictures), partial(peer, url)) for url in bench.peers]):
        model = hub.load(AutoModelForImageTextToText, settings.model, **hub.quantized("none", bench.machine))
        batch = pictures[: sizes.plain_batch]
        rivals = [
            Rival(ALONE, sizes.alone, lambda: stock(ALONE, pictures[: sizes.alone], 1)),
            Rival(BATCHED, len(batch), lambda: stock(BATCHED, batch, len(batch)), once=True),
        ]
    race("Captions", *rivals, fast, repeats=sizes.repeats, notes=notes)


@contextmanager
def _timing_steps(model: Any, steps: dict[int, list[float]]) -> Iterator[None]:
    """Adds the time from each decoding step's start to the next pass's, by its rows."""
    rows, began = 0, 0.0

    def note(_: Any, args: Any, inputs: dict[str, Any]) -> None:
        nonlocal rows, began
        if rows:
            steps[rows].append(now() - began)
        ids = inputs["input_ids"]
        rows = len(ids) if ids.shape[1] == 1 else 0
        began = now()

    with model.register_forward_pre_hook(note, with_kwargs=True):
        yield


@torch.inference_mode()
def _step_beside_products(model: Any, steps: dict[int, list[float]]) -> str:
    """At the number of rows that took the most time."""
    rows = max(steps, key=lambda count: sum(steps[count]))
    layers = [layer for layer in model.get_decoder().modules() if isinstance(layer, torch.nn.Linear)]
    inputs = {layer: layer.weight.new_ones(rows, layer.in_features) for layer in [*layers, model.lm_head]}
    products = []
    for _ in range(9):
        began = now()
        for layer, values in inputs.items():
            layer(values)
        products.append(now() - began)
    step, alone = statistics.median(steps[rows]), statistics.median(products)
    return f"A step of {rows} rows takes {1000 * step:.0f} ms, {step / alone:.2f} times its linear layers' products."


def _served_captions(bench: Bench, url: str) -> int:
    """Captions the pictures through the product's own client, into an empty cache. Returns the tokens written."""
    settings = copy.deepcopy(bench.settings)
    settings.cache.dir, server = tempfile.mkdtemp(dir=bench.scratch), settings.captions.server
    server.url, server.concurrency, server.timeout = url, settings.captions.batch_size, 3600
    captioner = Captions(settings, bench.machine)
    pictures = {number.to_bytes(4): path for number, path in enumerate(bench.pictures(bench.sizes.captions))}
    if not all(key in pictures for batch in captioner.compute(pictures) for key in batch):
        raise StageError(f"{url} failed on some pictures")
    return captioner.chat.spent["completion"]


def sam(bench: Bench) -> None:
    """At the model's own size, and beside fp32 on any device."""
    stock_model = hub.load_weights(SamModel, bench.settings.sam.model, dtype=torch.float32).to(bench.machine.device)
    size, grid = stock_model.config.vision_config.image_size, bench.settings.sam.grid
    processor = SamImageProcessor(size={"longest_edge": size}, pad_size={"height": size, "width": size})
    settings = replace(bench.settings, sam=replace(bench.settings.sam, picture_size=size))
    encoder, pictures = SamEncoder(settings, bench.machine), bench.pictures(bench.sizes.sam)
    few = pictures[: max(1, len(pictures) // 8)]
    first: dict[str, torch.Tensor] = {}

    def stock() -> None:
        for path in reversed(few):
            values = processor(prepare_picture(path, size, settings.data.crop), return_tensors="pt").pixel_values
            maps = stock_model.get_image_embeddings(values.to(bench.machine.device))
            first["stock"] = torch.nn.functional.adaptive_avg_pool2d(maps, grid)[0].flatten(1).T.cpu()

    def ours() -> None:
        first["ours"], *_ = encoder.encode(pictures)

    def error() -> float:
        return float((first["ours"] - first["stock"]).norm() / first["stock"].norm())

    flops = count_flops(lambda: list(encoder.encode(pictures[:1])))
    rivals = [Rival("smart-solver, short job", len(pictures), torch.compiler.set_stance("force_eager")(ours))]
    if bench.compiles:
        encoder.compile()
        ours()
        rivals.append(Rival("smart-solver, long job (compiled)", len(pictures), ours))
    fast = rivals[-1]
    race(
        f"SAM tokens at {size} pixels",
        Rival("Stock, fp32, one at a time", len(few), stock),
        *rivals,
        repeats=bench.sizes.repeats,
        notes=lambda: (
            f"{bench.share(flops, fast.rate)} The first picture's tokens differ by {error():.1e} of their norm."
        ),
    )
