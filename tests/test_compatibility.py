"""Release 0.2.0's seeds keep their results, its pickles and checkpoints load, and its manual's examples run."""

import json
import lzma
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from compatibility.cases import CASES, run_calls
from compatibility.examples import run_examples
from compatibility.summaries import assert_matches_summary

import torchaug_ext as T
from references.classification import train
from references.common import loaders

# T.JPEG calls torchvision's codec, which torchvision 0.29 deprecates.
pytestmark = pytest.mark.filterwarnings("ignore:The image decoding and encoding:DeprecationWarning")

FIXTURE_DIRECTORY = Path(__file__).parent / "compatibility" / "0.2.0"
EXPECTED_OUTPUTS = json.loads(lzma.decompress((FIXTURE_DIRECTORY / "outputs.json.xz").read_bytes()))
MANUAL_EXAMPLES = json.loads((FIXTURE_DIRECTORY / "manual_examples.json").read_text())
TRAINING = json.loads((FIXTURE_DIRECTORY / "training.json").read_text())
# 0.2.0 took a keypoint as a pixel's corner in these, which is less than a pixel from its present result.
RESAMPLES_KEYPOINTS = ("RandomAffine", "RandomPerspective", "RandomResizedCrop", "RandomRotation")


def assert_reproduces_outputs(name, pipeline):
    outputs = run_calls(CASES[name], pipeline)
    for call_name, summary in EXPECTED_OUTPUTS[name].items():
        if name in RESAMPLES_KEYPOINTS:
            summary = {
                path: leaf | {"tolerance": 1000} if "keypoints" in path else leaf for path, leaf in summary.items()
            }
        assert_matches_summary(outputs[call_name], summary, call_name)


@pytest.mark.usefixtures("cpu_isa")
@pytest.mark.parametrize("name", EXPECTED_OUTPUTS)
def test_seeds_reproduce_recorded_outputs(name):
    assert_reproduces_outputs(name, CASES[name].make_pipeline())


@pytest.mark.parametrize("name", EXPECTED_OUTPUTS)
def test_recorded_pickles_reproduce_recorded_outputs(name):
    with zipfile.ZipFile(FIXTURE_DIRECTORY / "pickles.zip") as archive:
        pipeline = pickle.loads(archive.read(f"{name}.pickle"))
    assert_reproduces_outputs(name, pipeline)
    assert_reproduces_outputs(name, pickle.loads(pickle.dumps(pipeline)))


@pytest.mark.parametrize("name", ["resnet_train", "GaussianNoise", "GaussianBlur", "RandomIoUCrop", "flow-dense"])
def test_comparison_detects_changed_seeds(name):
    # A leading random transform shifts the position of every later random decision.
    shifted = T.Compose([T.RandomApply([T.Identity()]), CASES[name].make_pipeline()])
    with pytest.raises(AssertionError):
        assert_reproduces_outputs(name, shifted)


def test_recorded_checkpoint_evaluates_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(loaders.tqdm, "monitor_interval", 0)  # its thread would outlive the test
    checkpoint = str(FIXTURE_DIRECTORY / "checkpoint.pth")
    arguments = [*TRAINING["arguments"], "--output-dir", str(tmp_path)]
    (evaluated,) = train.main([*arguments, "--weights", checkpoint, "--test-only"])
    assert evaluated["acc@1"] == pytest.approx(TRAINING["saved_epoch"]["acc@1"], abs=5)  # one of 24 samples
    (resumed,) = train.main([*arguments, "--resume", checkpoint, "--epochs", "4"])
    assert resumed["loss"] == pytest.approx(TRAINING["resumed_epoch"]["loss"], rel=0.01)


@pytest.mark.parametrize("page", MANUAL_EXAMPLES)
def test_recorded_manual_examples_run(page):
    run_examples(MANUAL_EXAMPLES[page])


def test_recorded_pickle_loads_before_the_package_is_imported():
    script = "import pickle, sys; print(pickle.loads(sys.stdin.buffer.read()).__name__)"
    reference = b"ctorchaug_ext.core.kinds\nFlow\n."  # as 0.2.0 pickled this class
    result = subprocess.run(
        [sys.executable, "-c", script], input=reference, capture_output=True, check=True, cwd=Path(__file__).parents[1]
    )
    assert result.stdout.split() == [b"Flow"]
