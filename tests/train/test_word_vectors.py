import gensim.downloader
import numpy as np
import pytest
from gensim.models import KeyedVectors

from czsl_core import CzslError
from czsl_core.vocabulary import Vocabulary
from czsl_train.word_vectors import word_similarities

GLOVE = "navy 1 0\nblue 0 1\nred 3 4\nhat 1 1\n"
VOCABULARY = Vocabulary(("Navy Blue", "Red", "Zorp"), ("hat",))
EXPECTED = [[1, 7 / 50**0.5, 0], [7 / 50**0.5, 1, 0], [0, 0, 1]]


@pytest.mark.parametrize("content", [GLOVE, GLOVE + "\n \n", "4 2\n" + GLOVE])
def test_names_average_their_words_and_unknown_ones_stand_alone(tmp_path, caplog, content):
    (tmp_path / "vectors.txt").write_text(content)
    states, objects = word_similarities(str(tmp_path / "vectors.txt"), VOCABULARY, None)
    assert np.allclose(states, EXPECTED)
    assert objects.tolist() == [[1]]
    assert "No word vector for Zorp" in caplog.text


@pytest.mark.parametrize(("known", "binary"), [("glove-wiki-gigaword-300", False), ("word2vec-google-news-300", True)])
def test_a_name_is_downloaded_through_gensim(monkeypatch, capsys, tmp_path, known, binary):
    def load(name, return_path=False):
        print("progress")
        assert return_path, "gensim would import a downloaded module"
        if name != known:
            raise ValueError("Incorrect model/corpus name")
        vectors = KeyedVectors(2)
        vectors.add_vectors(["navy", "blue", "red"], np.array([[1, 0], [0, 1], [3, 4]]))
        path = str(tmp_path / f"{name}.gz")
        vectors.save_word2vec_format(path, binary=binary)
        return path

    monkeypatch.setattr(gensim.downloader, "load", load)
    states, _ = word_similarities(known, VOCABULARY, None)
    assert np.allclose(states, EXPECTED)
    assert capsys.readouterr().out == ""
    with pytest.raises(CzslError, match=r"Incorrect model.*text-tower"):
        word_similarities("glove-other", VOCABULARY, None)


@pytest.mark.parametrize("content", ["", "word,1,2\n", "red 1 2\nblue 1 2 3\n", "red one two\n"])
def test_a_file_in_another_format_is_refused(tmp_path, content):
    (tmp_path / "vectors.txt").write_text(content)
    with pytest.raises(CzslError, match="not in GloVe's or word2vec's format"):
        word_similarities(str(tmp_path / "vectors.txt"), VOCABULARY, None)
