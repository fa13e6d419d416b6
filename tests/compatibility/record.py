"""Record the fixtures of a release into a directory named after its version.

Run it from `tests`, with a built checkout of that release first on the path:

    PYTHONPATH=RELEASE_CHECKOUT python -m compatibility.record
"""

import json
import lzma
import pickle
import shutil
import tempfile
import zipfile
from pathlib import Path

import torchaug_ext as T
from compatibility.cases import CASES, run_calls
from compatibility.examples import extract_examples
from compatibility.summaries import summarize_output
from references.classification import train

# A MobileNetV2 of one block keeps the checkpoint small.
TRAINING_ARGUMENTS = [
    *("--device", "cpu", "--generated-samples", "96", "-b", "8", "--opt", "sgd", "--lr", "0.05"),
    *("--model", "mobilenet_v2", "--model-options"),
    json.dumps({"width_mult": 0.125, "round_nearest": 4, "inverted_residual_setting": [[1, 32, 1, 2]]}),
]


def record_pipelines(output_directory):
    summaries = {}
    with zipfile.ZipFile(output_directory / "pickles.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, case in CASES.items():
            pipeline = case.make_pipeline()
            summaries[name] = {call: summarize_output(output) for call, output in run_calls(case, pipeline).items()}
            # Pickled after use, so that the fixture includes any cached state.
            archive.writestr(f"{name}.pickle", pickle.dumps(pipeline))
    text = json.dumps(summaries, separators=(",", ":"))
    (output_directory / "outputs.json.xz").write_bytes(lzma.compress(text.encode(), preset=9))


def record_training(output_directory):
    with tempfile.TemporaryDirectory() as run_directory:
        arguments = [*TRAINING_ARGUMENTS, "--output-dir", run_directory]
        *_, saved = train.main([*arguments, "--epochs", "3", "--seed", "3"])
        checkpoint = shutil.copy(Path(run_directory, "checkpoint.pth"), output_directory)
        (resumed,) = train.main([*arguments, "--epochs", "4", "--resume", str(checkpoint)])
    metrics = {"arguments": TRAINING_ARGUMENTS, "saved_epoch": saved, "resumed_epoch": resumed}
    (output_directory / "training.json").write_text(json.dumps(metrics, indent=1) + "\n")


def main():
    output_directory = Path(__file__).with_name(T.__version__)
    output_directory.mkdir()
    record_pipelines(output_directory)
    record_training(output_directory)
    examples = extract_examples(Path(T.__file__).parents[1])
    (output_directory / "manual_examples.json").write_text(json.dumps(examples, indent=1) + "\n")


if __name__ == "__main__":
    main()
