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
    l/ ł  L/ Ł  d- đ  D- Đ  V^ ⱱ  -5 ˥  -4 ˦  -3 ˧  -2 ˨  -1 ˩  bs \
    ~^ ◌̃  '^ ◌́  `^ ◌̀  -^ ◌̄  ^^ ◌̂  v^ ◌̌  :^ ◌̈  N^ ◌̆  T^ ◌̝  x^ ◌̽  0v ◌̥  |v ◌̩  Nv ◌̪  ~v ◌̰  :v ◌̤  nv ◌̯  li ◌͡
""".replace("◌", "").split()
_LETTERS = dict(zip(_PAIRS[::2], _PAIRS[1::2], strict=True))
_ACCENTS = {'"': "\u0308", "'": "\u0301", "`": "\u0300", "^": "\u0302", "~": "\u0303", ",": "\u0327", "<": "\u030c"}
_TRIGRAPH = re.compile(r"\\(\S\S)")


def _letter(trigraph: re.Match[str]) -> str:
    code = trigraph[1]
    if code in _LETTERS:
        return _LETTERS[code]
    if code[0].isalpha() and code[1] in _ACCENTS:
        return code[0] + _ACCENTS[code[1]]
    raise InputError(f"{trigraph[0]} is a Praat symbol that is not known here; in Praat, choose Convert to Unicode")


def to_unicode(text: str) -> str:
    return unicodedata.normalize("NFC", _TRIGRAPH.sub(_letter, text)) if "\\" in text else text
