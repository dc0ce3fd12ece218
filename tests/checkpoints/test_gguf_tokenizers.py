"""The tokenizer of each kind of file, as an engine loads it, against llama-tokenize."""

import json
import random
import re

import pytest
import transformers
from support import gguf_files, llama_cpp
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from ep_plugin.checkpoints.gguf.checkpoint import Checkpoint
from ep_plugin.checkpoints.gguf.config import model_config
from ep_plugin.checkpoints.gguf.folder import write_model_folder
from ep_plugin.checkpoints.gguf.generation import generation_config
from ep_plugin.checkpoints.gguf.splitting import RULES
from ep_plugin.checkpoints.gguf.tokenizer import tokenizer_files

BOS, EOS, USER = (f"<\uff5c{name}\uff5c>" for name in ("begin\u2581of", "end\u2581of", "User"))
DEEPSEEK = [
    f"<\uff5c{name.replace(' ', chr(0x2581))}\uff5c>"
    for name in ("tool sep", "search begin", "search end", "place holder no 7", " pad ")
]
# A file, and control tokens as the converter writes them: those that an answer shows, those that it
# hides, and those that end it without a key that says so.
CASES = {
    "deepseek-v3": ("small", DEEPSEEK[:3], DEEPSEEK[3:], []),
    "deepseek-llm": ("small", DEEPSEEK[:3], DEEPSEEK[3:], []),
    "joyai-llm": ("small", DEEPSEEK[:3], DEEPSEEK[3:], []),
    "kimi-k2": ("small", ["<|tool_call_end|>", "<think>"], ["[BOS]"], ["<|im_end|>", "[EOT]"]),
    "qwen2": ("qwen3moe", ["<|fim_middle|>"], ["<|im_start|>"], ["<|im_end|>", "<|endoftext|>"]),
    "glm4": ("glm4moe", ["<|end_of_box|>"], ["<sop>", "[gMASK]"], ["<|endoftext|>"]),
    "refact": ("granitemoe", [], ["<|start_of_role|>"], ["<|end_of_text|>"]),
}  # fmt: skip
PIECES = [
    "the", "Expert", "it's", "'LL", "'re", " ", " ", "  ", "\t", "\n", "\r\n", "7", "2048", "3.14",
    "...", "(x)", "#define", "_", "naïve", "e\u0301", "Привет", "բարեւ", "مرحبا", "हिन्दी", "专家",
    "々", "\u3007", "\U00020000", "ひらがな", "한국어", "。", "\uff0c", "“", "€", "½", "🙂",
    "\U0001d400", "\u00a0", "\u2003", "\u200b", "\x0b", "\x85", USER, EOS,
]  # fmt: skip


@pytest.fixture(scope="module")
def learnt():
    """The merges are learnt on unsplit text, so a split in the wrong place changes the tokens."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=2500, initial_alphabet=alphabet, show_progress=False)
    learner.train_from_iterator(["".join(random.Random(0).choices(PIECES, k=9000))], trainer)
    return json.loads(learner.to_str())["model"]


@pytest.mark.parametrize("rule", CASES)
def test_the_tokenizer_agrees_with_llama_cpp(tiny_gguf, learnt, tmp_path, rule):
    model, shown, hidden, stops = CASES[rule]
    markers = [*shown, *hidden, *stops]
    pieces = PIECES
    if rule == "kimi-k2":  # llama.cpp departs from its rule at capitals, marks and rare Han
        unlike = ("Expert", "'LL", "Привет", "\U0001d400", "e\u0301", "हिन्दी", "々", "\u3007")
        pieces = [piece for piece in PIECES if piece not in unlike]
    text = "".join(random.Random(0).choices(pieces + markers, k=9000))
    if rule == "deepseek-llm":  # its own pattern joins this space to CJK, and llama.cpp does not
        text = text.replace("\u2003", " ")
    keys = {
        "pre": rule, "tokens": [BOS, EOS, *learnt["vocab"], USER, *markers],
        "token_type": [3, 3, *[1] * len(learnt["vocab"]), 4, *[3] * len(markers)],
        "merges": [" ".join(pair) for pair in learnt["merges"]],
        "bos_token_id": 0, "eos_token_id": 1, "add_bos_token": rule == "deepseek-v3",
    }  # fmt: skip
    changes = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    changes["tokenizer.chat_template"] = "{{ bos_token }}" + USER + "{{ messages[0].content }}"
    path = gguf_files.change(
        tiny_gguf(model) / "model.gguf", tmp_path / "changed.gguf", changes,
        architecture="deepseek2" if model == "small" else model,
    )  # fmt: skip
    checkpoint = Checkpoint.open(path)
    generation = generation_config(checkpoint.metadata)
    folder = write_model_folder(checkpoint, tmp_path, model_config(checkpoint), generation, True)

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder.path)
    ids = tokenizer.encode(text)
    assert ids == llama_cpp.tokenize(path, text, tmp_path)
    left_out = "|".join(map(re.escape, [EOS, *hidden, *stops]))
    assert tokenizer.decode(ids, skip_special_tokens=True) == re.sub(left_out, "", text)
    assert set(generation["eos_token_id"]) == llama_cpp.stop_tokens(path)
    assert len(generation["eos_token_id"]) == 1 + len(stops)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    assert chat == f"{BOS}{USER}Hi"


def test_kimis_words_keep_their_marks_and_end_before_a_capital():
    words = ["हिन्दी", " ที่นี่", " cafe\u0301", " get", "HTTPName's", " I'LL", "人々\u3007", "202", "6"]
    split = pre_tokenizers.Split(Regex(*RULES["kimi-k2"].splits), "isolated")
    assert [word for word, _ in split.pre_tokenize_str("".join(words))] == words


@pytest.mark.parametrize(("rule", "ids"), [("glm4", [3]), ("qwen2", [2, 1])])
def test_only_glm_takes_a_word_that_no_merge_gives(rule, ids):
    """As its own tokenizer does, and llama.cpp only in newer releases."""
    keys = {"model": "gpt2", "pre": rule, "tokens": ["a", "b", "ab", "abb"], "merges": ["a b"]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    files = tokenizer_files(metadata | {"tokenizer.ggml.token_type": [1] * 4})
    assert Tokenizer.from_str(files["tokenizer.json"]).encode("abb").ids == ids
