from types import SimpleNamespace

import numpy as np
import pytest

from czsl_runtime import Frame
from czsl_runtime.objects.counting import ObjectCounter
from czsl_runtime.objects.locator import Scene

IMAGE = np.zeros((200, 600, 3), np.uint8)


def scenes(boxes_at, times, source="a.mp4"):
    for time in times:
        boxes = np.array(boxes_at(time), dtype=int).reshape(-1, 4).clip(0, [600, 200, 600, 200])
        yield Frame(source, IMAGE, time), Scene(IMAGE, (0, 0, 600, 200), boxes[boxes[:, 2] > boxes[:, 0]])


def count(stream):
    counter = ObjectCounter(lambda views: SimpleNamespace(views=[view.shape[:2] for view in views]))
    return (answer for _, answers in counter.count(stream) for answer in answers)


def row(time, speed=10):
    """Twenty boxes of 60 pixels, 100 apart, in one lane."""
    return [(speed * time - 100 * item - 60, 70, speed * time - 100 * item, 130) for item in range(20)]


@pytest.mark.parametrize(
    "times",
    [range(270), range(0, 270, 4), [*range(30), *(30 + np.random.RandomState(0).randint(1, 13, 45).cumsum()).tolist()]],
    ids=["every frame", "one in four", "a camera that drops up to 12"],
)
def test_each_object_is_answered_once_from_a_few_whole_views(times):
    answers = list(count(scenes(row, times)))
    assert [answer.track for answer in answers] == list(range(1, 21))
    assert {tuple(answer.views) for answer in answers} == {((60, 60),) * 3}


def test_a_belt_may_stop_and_a_detector_may_miss_some_frames():
    def boxes(time):
        return [] if time % 9 > 6 else row(min(time, 50) + max(time - 120, 0), speed=5)

    assert len(list(count(scenes(boxes, range(620))))) == 20


def test_objects_that_touch_for_a_while_stay_two():
    def boxes(time):
        x = 5 * time
        return [(x, 40, x + 60, 160)] if 20 < time < 60 else [(x, 40, x + 60, 95), (x, 105, x + 60, 160)]

    assert len(list(count(scenes(boxes, range(100))))) == 2


def test_an_object_that_never_shows_whole_is_answered_from_its_largest_view():
    (answer,) = count(scenes(lambda time: [(20 * time - 80, 0, 20 * time, 200)], range(40)))
    assert answer.views == [(200, 80)]


def test_a_flicker_is_not_counted_and_not_hidden(caplog):
    assert list(count(scenes(lambda time: [(50, 50, 90, 90)] if time == 3 else [], range(30)))) == []
    assert "1 boxes showed in one frame only" in caplog.text


def test_no_track_runs_from_one_video_into_the_next():
    still = lambda time: [(50, 50, 90, 90)]  # noqa: E731
    assert len(list(count([*scenes(still, range(5)), *scenes(still, range(5)), *scenes(still, [7, 8], "b.mp4")]))) == 3


def test_an_interruption_answers_for_the_objects_in_view():
    def camera():
        yield from scenes(row, range(15))
        raise KeyboardInterrupt

    answers = []
    with pytest.raises(KeyboardInterrupt):
        answers.extend(count(camera()))
    assert len(answers) == 2
