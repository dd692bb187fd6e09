"""Praat shows a backslash and two signs as one letter, and saves them as they were typed.

https://www.fon.hum.uva.nl/praat/manual/Special_symbols.html
"""

import re
import unicodedata

from nanoaudio.console import InputError

_PAIRS = r"""
    sw ə  ef ɛ  ct ɔ  as ɑ  ae æ  vt ʌ  ic ɪ  yc ʏ  hs ʊ  i- ɨ  u- ʉ  o- ɵ  o/ ø  oe œ  Oe ɶ  mt ɯ  rh ɤ  er ɜ  at ɐ
    ab ɒ  e- ɘ  kb ɞ  sr ɚ  ng ŋ  nj ɲ  n. ɳ  nc ɴ  mj ɱ  sh ʃ  zh ʒ  s. ʂ  z. ʐ  cc ɕ  zc ʑ  tf θ  dh ð  ff ɸ  bf β
    gf ɣ  cf χ  ri ʁ  h- ħ  9e ʕ  h^ ɦ  jc ʝ  ?g ʔ  ?- ʡ  t. ʈ  d. ɖ  j- ɟ  gs ɡ  gc ɢ  b^ ɓ  d^ ɗ  j^ ʄ  g^ ɠ  G^ ʛ
    fh ɾ  f. ɽ  rt ɹ  r. ɻ  rc ʀ  bc ʙ  l- ɬ  lz ɮ  l. ɭ  l~ ɫ  yt ʎ  lc ʟ  vs ʋ  ml ɰ  wt ʍ  ht ɥ  O. ʘ  |1 ǀ  |2 ǁ
    |- ǂ  :f ː  .f ˑ  '1 ˈ  '2 ˌ  ap ʼ  ^h ʰ  ^j ʲ  ^w ʷ  ^n ⁿ  ^l ˡ  ^g ˠ  ^9 ˁ  ss ß  O/ Ø  Ae Æ  ao å  Ao Å  th þ
    l/ ł  L/ Ł  d- đ  D- Đ  bs \
"""
_LETTERS = dict(zip(_PAIRS.split()[::2], _PAIRS.split()[1::2], strict=True))
_MARKS = {
    "~^": "\u0303",
    "'^": "\u0301",
    "`^": "\u0300",
    "-^": "\u0304",
    "^^": "\u0302",
    "v^": "\u030c",
    ":^": "\u0308",
}
_MARKS |= {
    "0v": "\u0325",
    "|v": "\u0329",
    "Nv": "\u032a",
    "~v": "\u0330",
    ":v": "\u0324",
    "nv": "\u032f",
    "li": "\u0361",
}
_ACCENTS = {'"': "\u0308", "'": "\u0301", "`": "\u0300", "^": "\u0302", "~": "\u0303", ",": "\u0327", "<": "\u030c"}
_TRIGRAPH = re.compile(r"\\(\S\S)")


def _letter(trigraph: re.Match[str]) -> str:
    code = trigraph[1]
    first, second = code[0], code[1]
    if known := _LETTERS.get(code) or _MARKS.get(code):
        return known
    if first.isalpha() and second in _ACCENTS:
        return first + _ACCENTS[second]
    raise InputError(f"{trigraph[0]} is a Praat symbol that is not known here; in Praat, choose Convert to Unicode")


def to_unicode(text: str) -> str:
    return unicodedata.normalize("NFC", _TRIGRAPH.sub(_letter, text)) if "\\" in text else text
