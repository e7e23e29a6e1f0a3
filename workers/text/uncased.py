"""Tokenize for an uncased BERT as it was trained: decompose, and drop accents but not the marks that are vowels.

llama.cpp decomposes only partly, which loses Hangul; drops every mark, which garbles Hindi and Tamil; and spells out
words so long that BERT has only seen them as unknown. Text with none of these goes to llama.cpp whole.
"""

import unicodedata

import regex

from workers.text.vocabulary import TooLong, Vocabulary

_LONGEST_WORD = 100
_NEEDS_CARE = regex.compile(rf"[\p{{Mc}}\p{{Me}}]|(?<!\S)\S{{{_LONGEST_WORD + 1}}}")
_DROPPED = regex.compile(r"[\p{Mn}\p{Cf}]")
_WORD_OR_SIGN = regex.compile(r"[^\s\p{P}\p{Han}$+<=>^`|~]+|\S")


class UncasedWordPiece:
    def __init__(self, vocabulary: Vocabulary) -> None:
        table = vocabulary.table
        self._vocabulary, self._unknown = vocabulary, table.special["[UNK]"]
        self._ids = {table.text(token): token for token in range(len(table.pieces))}

    @staticmethod
    def suits(vocabulary: Vocabulary) -> bool:
        return "[UNK]" in vocabulary.table.special and vocabulary.encode("É") == vocabulary.encode("e")

    def encode(self, text: str, most_tokens: int) -> list[int]:
        text = unicodedata.normalize("NFD", text)
        if not _NEEDS_CARE.search(text):
            return self._vocabulary.encode(self._vocabulary.guard(text), most_tokens)
        tokens: list[int] = []
        for word in (match[0] for match in _WORD_OR_SIGN.finditer(_DROPPED.sub("", text))):
            if len(tokens) > most_tokens:
                raise TooLong(len(tokens))
            tokens += self._split(word.lower()) if _NEEDS_CARE.search(word) else self._vocabulary.encode(word)
        return tokens

    def _split(self, word: str) -> list[int]:
        """The longest known piece first. A piece that begins a word begins with a space."""
        if len(word) > _LONGEST_WORD:
            return [self._unknown]
        tokens, rest = [], " " + word
        while rest:
            piece = next((rest[:end] for end in range(len(rest), 0, -1) if rest[:end] in self._ids), "")
            if not piece:
                return [self._unknown]
            tokens.append(self._ids[piece])
            rest = rest[len(piece) :]
        return tokens
