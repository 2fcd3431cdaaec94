"""Sets up `train`: settles the config, loads the data, builds the model, and hands it to `fit`."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from czsl_core.data import as_paths, for_folds, load_for_training, read_for_training
from czsl_core.data.checks import describe_axes, unreadable_photos
from czsl_core.data.dataset import Dataset, Split
from czsl_core.data.folds import FoldPlan, fits_one_fold, plan_default_folds, plan_folds
from czsl_core.data.possible_pairs import read_possible_pairs
from czsl_core.data.split_file import ensure_split, find_split_file
from czsl_core.data.splitting import Holdout
from czsl_core.data.unlabelled import find_unlabelled_photos, fingerprint
from czsl_core.errors import CzslError, ImageError
from czsl_core.images.background import find_background
from czsl_core.images.checksum import short_checksums
from czsl_core.images.known_photos import KnownPhotos
from czsl_core.log import log
from czsl_core.options import ReadOptions
from czsl_core.types import Array, Decide, StrPath
from czsl_core.vocabulary import union
from czsl_train.adaptation.recipe import adaptation_defaults
from czsl_train.backbones import load_backbone
from czsl_train.backbones.base import Backbone
from czsl_train.backbones.text_cache import TextEmbeddings
from czsl_train.config import TrainConfig, default_config, unset_settings
from czsl_train.devices import choose_device
from czsl_train.label_text import check_descriptions, descriptions_in, phrases_of, with_descriptions
from czsl_train.methods.base import Method
from czsl_train.methods.registry import find_method, read_code
from czsl_train.model import Model
from czsl_train.run import Epoch, Run, RunRecord, Task
from czsl_train.training.distributed import Distributed
from czsl_train.training.examples import Examples
from czsl_train.training.fit import fit
from czsl_train.training.losses import check_losses
from czsl_train.training.resume import find_previous_run, resumed_method_code, resumed_record
from czsl_train.trust import trust_code
from czsl_train.word_vectors import word_similarities

_MAX_NAMES_IN_WARNING = 10
# With fewer unseen pairs in validation, another split would give quite another epoch, bias and accuracy.
_FEW_UNSEEN_PAIRS = 10


def train_run(
    data: StrPath | Sequence[StrPath],
    folder: Path,
    config: TrainConfig | Mapping[str, Any] | None,
    holdout: Holdout | None = None,
    options: ReadOptions | None = None,
    skip_unreadable: bool = False,
    resume: bool = False,
    force: bool = False,
    pairs: StrPath | None = None,
    background: StrPath | None = None,
    unlabelled: Sequence[StrPath] = (),
    calibrates: bool = True,
    decide: Decide | None = None,
) -> Epoch:
    """Train a model and write it as a run. This is the body of `czsl_train.train`, which describes the arguments.

    Without `calibrates`, a method that trains nothing does not read the validation photos to be calibrated on them.
    """
    distributed = Distributed.from_environment()
    sets = as_paths(data)
    previous = find_previous_run(folder, resume, force)

    if previous and previous.record.finished and (pairs or background or decide not in (None, previous.record.decide)):
        raise CzslError(
            f"{folder} has finished, so it cannot take --pairs, --background or --decide. Give them to export."
        )
    if previous and previous.record.history and background and not _is_background_of(previous, Path(background)):
        raise CzslError(f"{folder} has embedded another background, or none. Give --background to export.")

    # The settings and the method.
    settings = None
    if isinstance(config, TrainConfig):
        config = config.updated({})  # checks the types of a config that was made in Python
    else:
        settings = config or {}
        config = (previous.record.config if previous else default_config(sets[0])).updated(settings)
    method_code = resumed_method_code(config, previous) if previous else read_code(config.method)
    if method_code is not None and previous is None:
        trust_code(method_code)  # the user named this file
    method = find_method(config.method, method_code)
    device = choose_device(config.device, distributed.local_rank)
    if previous is None:
        check_losses(config, has_teacher=False, has_unlabelled=bool(unlabelled))

    # The data, which is checked before anything is downloaded.
    if previous and config.folds is None:
        config = config.updated({"folds": previous.record.config.folds or 0})
    dataset, has_folds = _load_data(sets, options, config, method, holdout)
    log.info("%s", describe_axes(dataset.vocabulary))
    more_photos = find_unlabelled_photos(unlabelled, dataset)
    if config.photos_per_pair:
        dataset = dataset.capped(config.photos_per_pair)
    if skip_unreadable:
        unreadable = _find_unreadable(dataset, more_photos, config.bit_depth)
        dataset = dataset.without(unreadable) if unreadable else dataset
        more_photos = [path for path in more_photos if path not in unreadable]
    if settings is not None and previous is None:
        config = config.updated(adaptation_defaults(settings, dataset.splits["train"].paths, config.bit_depth))
    config = with_descriptions(config, dataset.descriptions)
    check_descriptions(dataset.vocabulary, descriptions_in(config))
    if method.trains:
        _check_training_data(dataset, has_folds)
    listed_pairs = None if pairs is None else read_possible_pairs(Path(pairs), dataset.vocabulary, _all_pairs(dataset))
    plan = _plan(dataset, config) if has_folds else None
    config = config.updated({"folds": plan and len(plan.is_held_out)})
    background_photos = [] if background is None else find_background(Path(background))
    if background_photos and not (dataset.splits["val"].paths or plan):
        raise CzslError("Rejection is learned by comparing --background with labelled photos, and there are none.")

    # The model.
    distributed.init_process_group(device)
    with distributed.main_process_first():
        model = _build_model(dataset, more_photos, config, method, method_code, previous)
    # None of these affects what is learned, so they may come after the model is built.
    model.record = dataclasses.replace(model.record, decide=decide or (previous.record.decide if previous else None))
    if listed_pairs is not None:
        model.task = dataclasses.replace(model.task, listed_pairs=listed_pairs)
    if background_photos:
        model.task = model.task.with_background(background_photos)

    # The epochs. A method that trains nothing can do without validation photos.
    held_out: Split | FoldPlan = dataset.splits["val"].take(np.arange(0))
    if plan:
        held_out = plan
    elif dataset.splits["val"].paths and (method.trains or calibrates):
        held_out = dataset.split("val")
    examples = Examples(
        dataset.splits["train"], more_photos, background=background_photos or model.task.find_background()
    )
    try:
        return fit(folder, model, examples, held_out, previous)
    except ImageError as error:
        raise ImageError(f"{error} To train without such photos, add --skip-unreadable.") from error


def _is_background_of(run: Run, folder: Path) -> bool:
    return np.array_equal(short_checksums(find_background(folder)), run.task().background_photos)


def _load_data(
    data: list[Path], options: ReadOptions | None, config: TrainConfig, method: type[Method], holdout: Holdout | None
) -> tuple[Dataset, bool]:
    """Load the data, and tell whether it is cross-validated, as it is by default unless it names validation photos."""
    if config.folds:
        _check_folds(config, method, holdout)
    elif config.folds == 0 or holdout or config.photos_per_pair or not method.trains:
        return load_for_training(data, holdout, config.seed, pairs_suffice=not method.trains, options=options), False
    listing = read_for_training(data, options)
    if not config.folds and not listing.needs_split:
        return Dataset.of(listing), False
    dataset = for_folds(listing)
    if not config.folds and not fits_one_fold(dataset):
        log.info("There are too many photos and combinations to cross-validate, so a split is held out")
        return Dataset.of(ensure_split(listing, holdout, config.seed)), False
    if split_file := find_split_file(listing):
        log.info("Training on every photo. To use the split in %s, add --holdout.", split_file)
    return dataset, True


def _plan(dataset: Dataset, config: TrainConfig) -> FoldPlan:
    if config.folds:
        return plan_folds(dataset, config.folds, config.seed)
    return plan_default_folds(dataset, config.seed, is_costly=config.adapt != "none" or config.augment)


def _find_unreadable(dataset: Dataset, unlabelled: Sequence[Path], bit_depth: int | None) -> set[Path]:
    faults = unreadable_photos([*dataset.splits["train"].paths, *dataset.splits["val"].paths, *unlabelled], bit_depth)
    if faults:
        first = next(iter(faults.values()))
        log.warning("Leaving out %d photos, which czsl-export check lists. The first: %s", len(faults), first.message)
    return set(faults)


def _check_folds(config: TrainConfig, method: type[Method], holdout: Holdout | None) -> None:
    if holdout:
        raise CzslError("--folds holds out pairs and photos in turn, so it rules out --holdout. Give one of them.")
    if config.photos_per_pair:
        raise CzslError("--folds ends by training on every photo, so it rules out photos_per_pair. Give one of them.")
    if not method.trains:
        raise CzslError(f"{config.method} trains nothing, so it needs no folds. Leave --folds out.")


def _all_pairs(dataset: Dataset) -> Array:
    return union(*(split.pairs for split in dataset.splits.values()))


def _check_training_data(dataset: Dataset, has_folds: bool) -> None:
    """Refuse or warn of the faults that show without reading any photo."""
    train = dataset.split("train")  # raises if the split is empty or a file is missing
    if not has_folds:
        unseen_count = int((dataset.vocabulary.locate(dataset.split("val").pairs, train.pairs) < 0).sum())
        if unseen_count < _FEW_UNSEEN_PAIRS:
            log.warning(
                "Validation has only %d unseen pairs, which is too few to rely on. For a model to deploy, add "
                "--folds 5: it holds out every pair in turn, and then trains on all of them.",
                unseen_count,
            )

    untrained = [repr(name) for _, name in dataset.untrained_names()]
    if untrained:
        names = ", ".join(untrained[:_MAX_NAMES_IN_WARNING])
        log.warning("No training photo has %s, so little can be learned of it.", names)

    listings = Counter(path for split in dataset.splits.values() for path in split.paths)
    repeated = sorted(path for path, count in listings.items() if count > 1)
    if repeated:
        raise CzslError(
            f"{repeated[0]} is listed again with another label, split or group. Keep one of its rows. "
            f"{len(repeated)} photos are, and czsl-export check lists those whose labels or splits differ."
        )


def _build_model(
    dataset: Dataset,
    unlabelled: Sequence[Path],
    config: TrainConfig,
    method: type[Method],
    method_code: str | None,
    previous: Run | None,
) -> Model:
    """Build the model with its initial weights, and the record of its run."""
    backbone, config = _load_backbone_and_defaults(config, method, previous)
    record = RunRecord(
        config=config,
        vocabulary=dataset.vocabulary,
        framing=backbone.preprocessing,
        towers=backbone.sources,
        method_code=method_code,
        data_fingerprint=fingerprint(dataset.fingerprint(), unlabelled) if unlabelled else dataset.fingerprint(),
        history=(),
    )
    if previous:
        record = resumed_record(record, previous)
        task = previous.task()
    else:
        task = _build_task(dataset, unlabelled, config, method, backbone)
    torch.manual_seed(config.seed)
    return Model(backbone, record, task)


def _load_backbone_and_defaults(
    config: TrainConfig, method: type[Method], previous: Run | None
) -> tuple[Backbone, TrainConfig]:
    """Load the backbone, and fill in the settings that were left as None, whose defaults depend on it."""
    if previous:
        # The run's own choices stand, whatever the defaults have become since.
        config = config.updated(unset_settings(config, vars(previous.record.config)))
        backbone, config = load_backbone(config, previous.record.towers)
    else:
        backbone, with_backbone_defaults = load_backbone(config)
        # The method's defaults override the backbone's, but never the user's own settings.
        method_defaults = Method.defaults(backbone.aligned) | method.defaults(backbone.aligned)
        config = with_backbone_defaults.updated(unset_settings(config, method_defaults))
        backbone.vision.token_grid = config.token_grid
    if not method.trains:
        config = config.updated({"epochs": 1})
    return backbone, config


def _build_task(
    dataset: Dataset, unlabelled: Sequence[Path], config: TrainConfig, method: type[Method], backbone: Backbone
) -> Task:
    """Collect what the run keeps of its data set."""
    train = dataset.splits["train"]
    phrases = phrases_of(dataset.vocabulary, config)
    embeddings = TextEmbeddings(backbone, config)
    state_similarity, object_similarity = word_similarities(str(config.word_vectors), phrases, embeddings)
    return Task(
        seen_pairs=train.pairs,
        known_pairs=_all_pairs(dataset),
        state_similarity=state_similarity,
        object_similarity=object_similarity,
        training_photos=short_checksums(train.paths if method.trains else ()),
        learned=KnownPhotos.of([*train.paths, *unlabelled] if method.trains else ()),
    )
