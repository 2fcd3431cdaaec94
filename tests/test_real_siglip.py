"""The default backbone, with its real weights."""

import csv

import pytest
import torch
import transformers
from PIL import Image

from czsl_train import train
from czsl_train.model import Model
from czsl_train.run import Run

PAIRS = [(state, fruit) for state in ("ripe", "unripe") for fruit in ("banana", "strawberry")]


@torch.no_grad()
def test_pairs_alone_give_the_model_that_transformers_gives(shared_data, tmp_path):
    (tmp_path / "pairs.csv").write_text("state,object\n" + "".join(f"{s.title()},{o}\n" for s, o in PAIRS))
    train(tmp_path / "pairs.csv", tmp_path / "run")
    run = Run.open(tmp_path / "run")
    with (shared_data / "fruit" / "labels.csv").open() as file:
        found = {(row["state"], row["object"]): row["image"] for row in csv.DictReader(file) if row["split"] != "test"}
    photos = [shared_data / "fruit" / found[pair] for pair in PAIRS if pair in found]
    model = Model.load(run)
    scorer = model.build_scorer(model.candidates("closed"))
    pixels = torch.stack([torch.tensor(run.record.framing.load(photo)) for photo in photos])
    features = model.tower(pixels)

    theirs = transformers.AutoModel.from_pretrained(run.record.config.backbone)
    processor = transformers.AutoProcessor.from_pretrained(run.record.config.backbone, backend="pil")
    prompts = [" ".join(["a photo of", *scorer.vocabulary.name(pair)]) for pair in scorer.pairs]
    inputs = processor(text=prompts, images=list(map(Image.open, photos)), padding="max_length", return_tensors="pt")
    expected = theirs(**inputs)
    torch.testing.assert_close(features.pooled, expected.vision_model_output.pooler_output, rtol=0, atol=1e-4)
    torch.testing.assert_close(torch.from_numpy(scorer.matrices["pairs"]), expected.text_embeds, rtol=0, atol=1e-4)
    scores = scorer.scores(model.heads(features).numpy())
    assert scores == pytest.approx((expected.logits_per_image - theirs.logit_bias).numpy(), abs=1e-3)
    named = [scorer.vocabulary.name(pair)[1] for pair in scorer.pairs[scores.argmax(axis=1)]]
    assert named == [pair[1] for pair in PAIRS if pair in found]
