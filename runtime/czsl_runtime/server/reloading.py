"""Opens and checks the served bundle, at the start and whenever its files change."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from czsl_core.errors import CheckFailed, first_line
from czsl_core.images.decoding import ImageSource, read_file
from czsl_core.limits import DEFAULT_COLLECT_MB
from czsl_core.log import log
from czsl_core.options import EngineOptions
from czsl_core.types import Decide, StrPath
from czsl_runtime.bundle import BUNDLE_FORMAT, Bundle
from czsl_runtime.objects.locator import Locator
from czsl_runtime.predictor import Predictor
from czsl_runtime.selfcheck import check_backend
from czsl_runtime.session import DEFAULT_BATCH, Session

_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Settings:
    """The `options` of `serve`, which hold for every bundle that it takes up."""

    top_k: int = 5
    min_confidence: float = 0.0
    decide: Decide | None = None
    roi: Sequence[float] | None = None
    find: ImageSource | None = None
    collect: StrPath | None = None
    collect_mb: float = DEFAULT_COLLECT_MB
    batch_size: int = DEFAULT_BATCH
    backend: str = "auto"
    engine: EngineOptions | None = None
    bit_depth: int | None = None


class Model(NamedTuple):
    """A bundle that has passed its checks, and what finds the objects for it."""

    predictor: Predictor
    locator: Locator


class Reloader:
    """Watches a bundle's folder, or a link to one.

    Attributes:
        error: Why the files that are there now are not being served, if they are not.
        results: How many replacements were "swapped" in, and how many "refused".
    """

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.error: str | None = None
        self.results = Counter({"swapped": 0, "refused": 0})
        self._folder = folder.absolute()
        self._settings = settings
        self._empty = read_file(settings.find) if isinstance(settings.find, (str, Path)) else settings.find
        self._tried = BUNDLE_FORMAT.stamp(self._folder)

    def open(self) -> Model:
        """Load the bundle, and check that it gives its expected outputs and suits the settings."""
        settings = self._settings
        bundle = Bundle.open(self._folder)
        session = Session.of(bundle, settings.backend, settings.engine)
        try:
            for check in check_backend(bundle, session.backend):
                if not check.passed:
                    raise CheckFailed(f"{self._folder} fails the {check.name} check: {check.detail}.")
            session = session.with_bit_depth(settings.bit_depth).deciding(settings.decide)
            predictor = Predictor.from_session(session)
            predictor.predict([], settings.top_k, settings.batch_size, min_confidence=settings.min_confidence)
            bundle.require_unchanged()
            return Model(predictor, Locator(session.preprocessing, settings.roi, self._empty))
        except BaseException:
            session.close()
            raise

    @contextlib.contextmanager
    def watching(self, swap: Callable[[Model], None]) -> Iterator[None]:
        """Hand each good replacement to `swap`, from another thread, until the block ends."""
        stop = threading.Event()
        thread = threading.Thread(target=self._watch, args=(swap, stop), name="czsl-reload", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def _watch(self, swap: Callable[[Model], None], stop: threading.Event) -> None:
        stamp = self._tried
        while not stop.wait(_POLL_SECONDS):
            previous, stamp = stamp, BUNDLE_FORMAT.stamp(self._folder)
            if stamp == self._tried or stamp != previous:  # a copy that is under way keeps changing it
                continue
            self._tried = stamp
            try:
                model = self.open()
            except Exception as error:  # whatever is wrong with the new bundle, the old one must go on
                self.error = first_line(error)
                self.results["refused"] += 1
                log.warning("The old bundle stays in service: %s.", self.error)
                continue
            swap(model)
            self.error = None
            self.results["swapped"] += 1
            log.info("Now serving %s", model.predictor.model)
