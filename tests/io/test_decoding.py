"""The encoding of a table that has few non-ASCII words."""

import numpy as np
import pandas as pd
import pytest

WESTERN_WORDS = ["Größe", "Füße", "süß", "Conceição", "créée", "Año", "µg/m³", "£", "Määrä"]
KOREAN_WORDS = ["가격", "서울", "남", "매출액", "똠방각하", "고객ID"]
CASES = [
    *((word, "cp1252") for word in WESTERN_WORDS),
    *((word, "cp949") for word in KOREAN_WORDS),
    *((word, name) for word in ("Größe", "가격") for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be")),
]


def encode_table(name, label, encoding, target="y"):
    return pd.DataFrame({name: [label, "abc"] * 100, target: np.arange(200) / 8}).to_csv(index=False).encode(encoding)


@pytest.mark.parametrize(("word", "encoding"), CASES)
def test_single_word_is_decoded_in_a_header_or_as_a_label(project, word, encoding):
    assert project.read(encode_table(word, "xyz", encoding)).schema.feature_columns[0].name == word
    assert word in project.read(encode_table("x", word, encoding)).schema.feature_columns[0].levels


@pytest.mark.parametrize(("word", "encoding"), [("값", "cp949"), ("ÖÄ", "cp1252"), ("GRÖßE", "cp1252")])
def test_configured_name_limits_the_candidate_encodings(project, word, encoding):
    assert project.read(encode_table("x", "xyz", encoding, word), target=word).schema.target == word
