"""The smoke test that `make dist-check` runs in each new environment."""

import sys
from pathlib import Path

import torch

import torchaug_ext as T

package = Path(T.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()
if torch.version.cuda:
    torch.ops.load_library(package / "_C_cuda.so")  # loading needs no GPU

train, images = T.presets.resnet_train(), torch.randint(256, (2, 3, 300, 400), dtype=torch.uint8)
assert T.Batched(train).plan(images).backend == "cpu"
reference = T.Batched(T.Compose([train], backend="torch"))
torch.testing.assert_close(T.Batched(train)(images, seed=0), reference(images, seed=0), rtol=0, atol=0.1)
print(f"{package} runs natively.")
