import numpy as np
from PIL import Image, ImageDraw

from czsl_core.images.known_photos import KnownPhotos
from tests.support.images import scene


def saved(folder, images, **options):
    folder.mkdir()
    for index, image in enumerate(images):
        image.save(folder / f"{index:03}.jpg", **options)
    return sorted(folder.iterdir())


def with_noise(image, seed):
    noise = np.random.default_rng(seed).integers(-4, 5, (image.height, image.width, 3))
    return Image.fromarray((np.asarray(image) + noise).astype(np.uint8))


def is_known(known, paths):
    return np.isin(known.identify(paths), known.checksums)


def test_a_copy_is_recognized_among_bursts_and_a_new_photo_is_not(tmp_path):
    shots = [with_noise(scene(item), shot) for item in range(20) for shot in range(5)]
    known = KnownPhotos.of(saved(tmp_path / "known", shots))
    copies = [shot.resize((120, 120)).transpose(Image.Transpose.FLIP_LEFT_RIGHT) for shot in shots[::5]]
    assert is_known(known, saved(tmp_path / "copies", copies, quality=90)).all()
    others = [*(scene(item) for item in range(20, 40)), Image.new("RGB", (9, 9))]
    assert not is_known(known, saved(tmp_path / "others", others)).any()


def test_a_fixed_cameras_other_photos_are_no_copies(tmp_path):
    def station(seed):
        image = scene(0)
        x, y = np.random.default_rng(seed).integers(0, 150, 2)
        ImageDraw.Draw(image).ellipse((x, y, x + 8, y + 8), "white")
        return with_noise(image, seed)

    known = KnownPhotos.of(saved(tmp_path / "known", map(station, range(40))))
    assert is_known(known, saved(tmp_path / "new", map(station, range(40, 80)))).mean() <= 0.1
