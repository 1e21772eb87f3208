"""Greedy, sampled and beam-5 generation over the validation split, against plain batched loops.

    python -m benchmarks.generation MODEL [--pairs N]

Both sides go from text to text. Each time is the shortest of three, taken in turn.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

import raydialog
from benchmarks.machine import hardware, own_peak_gb
from benchmarks.plain import PAD, PlainSeq2Seq, padded, unpadded

BATCH, BEAMS, ROUNDS = 56, 5, 3


@torch.no_grad()
def plain_beams(model: PlainSeq2Seq, encoded: tuple, limit: int) -> Tensor:
    memory, real = (part.repeat_interleave(BEAMS, dim=0) for part in encoded[:2])
    state = tuple(part.repeat_interleave(BEAMS, dim=1) for part in encoded[2])
    contexts, device = len(encoded[0]), memory.device
    scores = torch.tensor([0.0] + [-torch.inf] * (BEAMS - 1), device=device).repeat(contexts)
    written = torch.full((len(memory), 1), model.start, device=device)
    ended = torch.zeros(len(memory), dtype=torch.bool, device=device)
    for _ in range(limit):
        logits, state = model(written[:, -1:], memory, real, state)
        gains = logits[:, 0].log_softmax(dim=1).masked_fill_(ended[:, None], -torch.inf)
        gains[:, model.end].masked_fill_(ended, 0)
        scores, chosen = (scores[:, None] + gains).view(contexts, -1).topk(BEAMS)
        firsts = torch.arange(contexts, device=device)[:, None] * BEAMS
        parents = (firsts + chosen // gains.shape[1]).flatten()
        tokens = chosen.flatten() % gains.shape[1]
        written = torch.cat([written[parents], tokens.masked_fill(ended[parents], PAD)[:, None]], 1)
        state = tuple(part[:, parents] for part in state)
        scores, ended = scores.flatten(), tokens == model.end
        if ended.all():
            break
    return written[::BEAMS, 1:]


def timed(run: Callable[[], list[str]]) -> tuple[float, list[str]]:
    began = time.perf_counter()
    texts = run()
    return time.perf_counter() - began, texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--pairs", type=int)
    arguments = parser.parse_args()
    model = raydialog.load(arguments.model)
    valid, tokenizer, data = model.corpus().valid, model.tokenizer, model.card.data
    contexts = [each.messages for each in valid.examples(np.arange(arguments.pairs or len(valid)))]
    plain = PlainSeq2Seq(model.policy.trained_weights(), tokenizer.start, tokenizer.end)
    plain.to(model.policy.device)

    def ours(decoding: raydialog.Decoding) -> list[str]:
        return [texts[0] for texts in model.replies(contexts, decoding)]

    @torch.no_grad()
    def theirs(write: Callable[[tuple, int], Tensor]) -> list[str]:
        texts = []
        for start in range(0, len(contexts), BATCH):
            some = tokenizer.encode_contexts(contexts[start : start + BATCH], data.max_context)
            tokens = write(plain.encode(padded(some, model.policy.device)), data.max_response)
            texts += tokenizer.decode(unpadded(tokens))
        return texts

    print(hardware())
    methods = {
        "greedy": (raydialog.Decoding(), partial(plain.write, greedy=True)),
        "sampled": (raydialog.Decoding(sampling=raydialog.SamplingSettings()), plain.write),
        "beam-5": (raydialog.Decoding(beams=BEAMS), partial(plain_beams, plain)),
    }
    for name, (decoding, write) in methods.items():
        sides = partial(ours, decoding), partial(theirs, write)
        rounds = [[timed(side) for side in sides] for _ in range(ROUNDS)]
        (fast, our_texts), (slow, their_texts) = map(min, zip(*rounds, strict=True))
        same = np.mean([a == b for a, b in zip(our_texts, their_texts, strict=True)])
        print(f"{name}: {fast:.2f} s, plain {slow:.2f} s, {slow / fast:.1f}x; {same:.0%} the same")
    print(f"peak {own_peak_gb():.2f} GB, for both sides together")


if __name__ == "__main__":
    main()
