"""Undo what tools do to text on its way here, and take out what nobody said."""

import unicodedata
from collections.abc import Sequence

import regex

from nanoaudio.console import InputError

_PATTERN_SECONDS = 1  # for one text; a --drop pattern may come from somebody else's checkpoint

# Other code points for the same letter: by its place in an Arabic word, its width or its font; ligatures; and the
# radicals that PDFs give for Han characters. Superscripts are left alone, for they spell aspiration and tone.
_SHAPES = regex.compile(
    r"[[\p{dt=Initial}\p{dt=Medial}\p{dt=Final}\p{dt=Isolated}\p{dt=Wide}\p{dt=Narrow}\p{dt=Font}\ufb00-\ufb4f]"
    r"&&[\p{L}\p{M}\p{N}]||\u2f00-\u2fd5]",
    regex.VERSION1,
)
# Markup that may stand within a word.
_INLINE_MARKUP = regex.compile(
    r"""
      <(rt|rp)>[^<]*(?:</\1>)?                                      # a ruby reading in HTML and WebVTT
    | (?<=\p{Han})[《（(][\p{Hiragana}\p{Katakana}ー]{1,20}[》）)]    # and in plain Japanese
    | </?(?:a|b|c|i|s|u|em|strong|span|font|sub|sup|ruby|rb|v|lang)(?:\.[\w.-]+|\ +[\w:-]+=[^<>]{1,200})?>
    | <(?:v|lang)[ .][^<>]{0,200}>                                  # WebVTT's speaker and language
    | <\d\d:[\d:.]{5,12}>                                           # a word's time
    | \{\\[^{}]{0,200}\}                                            # a subtitle's style
    | \x1b\[[\d;]{0,20}[a-z]                                        # a terminal's colour
    """,
    regex.VERBOSE | regex.IGNORECASE,
)
_EVENTS = regex.compile(
    r"""
      \[[^\[\]]{0,80}\]                                             # [door slams]
    | \{[^{}]{0,80}\}                                               # {laugh}
    | (?<!\S)!SIL(?!\S)                                             # Kaldi's silence
    | \+\+\w{1,40}\+\+                                              # ++NOISE++
    | </?[\p{L}_#][\w:.#-]{0,40}(?:\ \w{1,20}|(?:\ +[\w:-]+=[^<>]{1,200}))?\ ?/?>   # <unk>, <no speech>, <p id="a">
    """,
    regex.VERBOSE,
)


def mend_encoding(text: str) -> str:
    """Make café of cafÃ©: UTF-8 that was once read in a code page, and saved again."""
    if text.isascii():
        return text
    import ftfy

    return ftfy.fix_encoding(text)


def plain_shapes(text: str) -> str:
    """One code point for each letter, however it was drawn."""
    return _SHAPES.sub(lambda shape: unicodedata.normalize("NFKC", shape[0]).lstrip(), text)


def _unescape(text: str) -> str:
    if "&" not in text:
        return text
    from ftfy.fixes import unescape_html  # unlike the standard library's, it leaves "this&not that" alone

    return unescape_html(text)


def drop_patterns(text: str, patterns: Sequence[str]) -> str:
    for pattern in patterns:
        try:
            text = regex.sub(pattern, "", text, timeout=_PATTERN_SECONDS)
        except regex.error as error:
            raise InputError(f"--drop {pattern} is not a regular expression ({error}); put \\ before signs") from None
        except TimeoutError:
            raise InputError(f"--drop {pattern} takes too long on {text[:40]!r}; write a simpler pattern") from None
    return text


def drop_tags(text: str, keep: str, dropped: list[str]) -> str:
    """Take out markup and event tags, and list them in `dropped`. A sign in `keep` is a letter, and opens no tag."""

    def drop(tag: regex.Match[str], gap: str) -> str:
        if tag[0][0] in keep:
            return tag[0]
        dropped.append(tag[0])
        return gap

    text = _INLINE_MARKUP.sub(lambda tag: drop(tag, ""), _unescape(text))
    return _EVENTS.sub(lambda tag: drop(tag, " "), text)
