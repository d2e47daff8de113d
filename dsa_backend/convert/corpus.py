"""From documents to sequences of tokens, for training and held out."""

import hashlib
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor

from dsa_backend.convert.texts import Texts, sample_documents
from dsa_backend.offline.errors import InputError

_HELD_OUT_SEQUENCES = 16
_CHARACTERS_A_TOKEN = 6  # more than text has, so that a sample is large enough
_PIECE = 1 << 18  # characters; the tokenizer takes 200 bytes for each
_BATCH = 64
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Corpus:
    """Documents are joined by the end token, and attention crosses them."""

    length: int
    training: Tensor  # one stream of tokens
    held_out: Tensor  # [sequences, length]
    begin: Tensor  # what the tokenizer puts before a text
    chat: tuple[Tensor, Tensor] | None  # what the chat template puts around a user's message

    def sequence(self, number: int) -> Tensor:
        """Return a training sequence. Any run of numbers covers the text evenly."""
        first = int(number * _GOLDEN_RATIO % 1 * (len(self.training) - self.length + 1))
        text = self.training[first : first + self.length]
        if self.chat is None or number % 4 != 3:
            return torch.cat([self.begin, text])[: self.length]
        # Heads attend to a template's tokens, which plain text never shows the indexer.
        message, answer = text.tensor_split([self.length * 3 // 4])
        return torch.cat([self.chat[0], message, self.chat[1], answer])[: self.length]

    def digest(self) -> str:
        return hashlib.sha256(self.training.numpy().data).hexdigest()[:16]


def build_corpus(texts: Texts, tokenizer: Any, length: int, sequences: int) -> Corpus:
    """Read enough for `sequences` training sequences, and hold out at most a tenth of the text."""
    documents = _tokenised(texts, tokenizer, length, sequences + _HELD_OUT_SEQUENCES, least=2)
    stream, begin = torch.cat(documents), _begin(tokenizer)
    held = max(1, min(_HELD_OUT_SEQUENCES, len(stream) // length // 10)) * length
    # The rest of the last held-out document is not trained on either, if the text can spare it.
    boundary = next(end for end in itertools.accumulate(map(len, documents)) if end >= held)
    training = stream[boundary if boundary <= len(stream) // 2 else held :]
    return Corpus(length, training, _rows(stream[:held], begin, length), begin, _chat(tokenizer))


def build_sequences(texts: Texts, tokenizer: Any, length: int, most: int) -> Tensor:
    """Return up to `most` sequences that do not overlap, [sequences, length]."""
    stream = torch.cat(_tokenised(texts, tokenizer, length, most, least=1))
    return _rows(stream, _begin(tokenizer), length)[:most]


def encode(tokenizer: Any, text: str) -> Tensor:
    return _tensor(tokenizer.encode(text, add_special_tokens=False))


def _tokenised(
    texts: Texts, tokenizer: Any, length: int, sequences: int, *, least: int
) -> list[Tensor]:
    characters = length * _CHARACTERS_A_TOKEN
    texts_read = sample_documents(texts, sequences * characters, max(_PIECE, characters))
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
    documents = [
        _tensor(ids + end)
        for first in range(0, len(texts_read), _BATCH)
        for ids in tokenizer(texts_read[first : first + _BATCH], **options)["input_ids"]
    ]
    if (found := sum(map(len, documents))) < least * length:
        raise InputError(
            f"the data has {found:,} tokens of distinct text, and a length of {length:,} needs at "
            f"least {least * length:,}"
        )
    return documents


def _rows(stream: Tensor, begin: Tensor, length: int) -> Tensor:
    rows = stream[: len(stream) // length * length].view(-1, length)
    return torch.cat([begin.expand(len(rows), -1), rows], 1)[:, :length]


def _begin(tokenizer: Any) -> Tensor:
    first = tokenizer.encode("a")[:1]
    return _tensor(first if first == [tokenizer.bos_token_id] else [])


def _chat(tokenizer: Any) -> tuple[Tensor, Tensor] | None:
    if not tokenizer.chat_template:
        return None
    message = {"role": "user", "content": "MESSAGE_TEXT"}
    try:
        text = tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False)
    except TemplateError:  # it wants other roles or arguments
        return None
    before, _, after = text.partition(message["content"])
    return encode(tokenizer, before), encode(tokenizer, after)


def _tensor(ids: list[int]) -> Tensor:
    return torch.tensor(ids, dtype=torch.int32, device="cpu")
