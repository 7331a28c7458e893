"""The recipes' reader, which is tried here without a model."""

import json
import runpy

import pytest
from command import ROOT
from hypothesis import given
from hypothesis import strategies as st

from maxagent.recipes.emitted.tunix_recipe import data

tokenizer_of = runpy.run_path(str(ROOT / "evals/post_training/tiny_tokenizer.py"))["tokenizer_of"]
QUESTION = [{"role": "user", "content": "Paris ?"}]


@given(
    rows=st.lists(st.dictionaries(st.text(), st.text('a \n\r\x0b\x85\u2028"\\é')), min_size=1),
    newline=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    gap=st.sampled_from(["\n", "\n\n", " \n\t\n"]),
)
def test_rows_come_back_however_the_file_was_saved(tmp_path, rows, newline, encoding, gap):
    text = gap.join(json.dumps(row, ensure_ascii=False) for row in rows)
    (tmp_path / "rows.jsonl").write_text(text, encoding=encoding, newline=newline)
    assert data.read(tmp_path / "rows.jsonl", lambda row: (row, 1), max_length=1) == rows


def test_long_rows_are_left_out_and_counted(tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text('{"size": 3}\n{"size": 4}\n')
    assert data.read(tmp_path / "rows.jsonl", lambda row: (row, row["size"]), max_length=3) == [{"size": 3}]
    assert "Left out 1 of 2 rows" in capsys.readouterr().err


@given(count=st.integers(1, 9), size=st.integers(1, 12), seed=st.integers())
def test_each_epoch_has_every_example_once(count, size, seed):
    drawn = [example for batch in data.batches(range(count), size, count, seed) for example in batch]
    assert [sorted(drawn[start : start + count]) for start in range(0, len(drawn), count)] == [[*range(count)]] * size


@pytest.mark.parametrize(("prompt", "end"), [(QUESTION, "<end>"), ("Paris ?", "<stop>")])
def test_a_turn_and_a_text_each_end_with_their_own_token(prompt, end):
    tokenizer = tokenizer_of("user Paris ?")
    tokenizer.add_special_tokens({"eos_token": "<stop>"})
    texts = data.Texts(tokenizer, len(tokenizer))
    assert tokenizer.convert_ids_to_tokens(texts.completion(prompt, "Paris")) == ["Paris", end]
    assert tokenizer.convert_ids_to_tokens(texts.end_token(prompt)) == end
