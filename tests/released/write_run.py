"""Write, on release 0.3 (440fc2d), a run folder with all its files and a corrected draft. See write.py.

    PYTHONPATH=/tmp/release python tests/released/write_run.py /recordings /tmp/release/runs/demo
    mv /recordings tests/released/run-0.3

The head is hardly trained, so it is told to keep its language model. A script corrects the draft.
"""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import infer
import models
import train_ctc

SIZES = dict(components=8, dim=8, hidden=8, kernel=3)
COMMAND = "--data speech --init encoder --out head --steps 10 --val-every 2 --batch-seconds 2 --nonspeech-seconds 0"


if __name__ == "__main__":
    import write

    from nanoaudio.language import fitting, tuning

    shutil.copytree(Path(__file__).parent / "v2/encoder", Path(sys.argv[1], "encoder"))
    os.chdir(sys.argv[1])
    write.write_blobs()
    models.ConvHead.SIZES |= SIZES
    fitting.Fitter._weights = lambda *_: tuning.Weights()
    train_ctc.main(COMMAND.split())
    expected = {name: write.outputs(name) for name in ("head", "head/heldout.pt")}
    for name, outputs in expected.items():
        outputs["words"] = infer.load(name).search.lm.texts[0].words.words
    Path("expected.json").write_text(json.dumps(expected))

    shutil.copy(Path(infer.__file__).parent / "data/embedded/speech/four-start-nine.ogg", "talk.ogg")
    infer.main(f"{sys.argv[2]} talk.ogg --format eaf --out drafts".split())
    draft = Path("drafts/talk.eaf")
    draft.write_text(re.sub("(?<=<ANNOTATION_VALUE>)[^<]+", "four stop nine", draft.read_text(), count=1))
    shutil.rmtree("captions")
    for file in [*Path().glob("*.wav"), *Path().glob("*/.lock"), Path("head/curves.png")]:
        file.unlink()
